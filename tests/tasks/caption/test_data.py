"""Caption files, photos and features as people really have them."""

import csv
import gzip
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import h5py
import helpers
import lmdb
import numpy as np
import pytest
import torch
from caption_helpers import TINY, call, parse, photos, train, write_json
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.cli.errors import InputError
from common.data.skipped import Skipped
from tasks.caption import backbone, feature_files, feature_store, layouts
from tasks.caption.columns import Options
from tasks.caption.photos import Album, Photo, UnreadableError, digests, list_photos
from tasks.caption.records import merged

WANTED = [("a.jpg", None, "train", ["A dog, running.", 'It\'s "fast"']), ("b.jpg", None, "train", ["Café"])]
PAIRS = [(image, caption) for image, _, _, captions in WANTED for caption in captions]


def read(*paths):
    return [(x.image, x.style, x.split, x.captions) for x in merged(layouts.Reader(Options(), Skipped()).read(paths))]


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


LAYOUTS = {
    "lines": "\n".join(json.dumps({"image": x[0], "captions": x[3]}) for x in WANTED),
    "list": json.dumps([{"File Name": image, "Caption": caption} for image, caption in PAIRS], indent=1),
    "csv": table([("Caption", "Image"), *(pair[::-1] for pair in PAIRS)]),
    "pandas": table([("", "image", "captions", "comment"), *((0, x[0], x[3], "checked") for x in WANTED)]),
    "excel": "sep=;\n" + table([("image", "text"), *PAIRS], delimiter=";"),
    "headless": table(PAIRS, delimiter=";"),
    "wide": table([("image", "caption", "caption"), *((x[0], *x[3]) for x in WANTED)], delimiter="\t"),
    "flickr8k": "\n".join(f"{image}#{number}\t{caption}" for number, (image, caption) in enumerate(PAIRS)),
    "flickr30k": "image_name| comment_number| comment\n" + "\n".join(f"{x}| 0| {y}" for x, y in PAIRS),
    "coco": json.dumps({
        "images": [{"id": x[0][0], "file_name": x[0]} for x in WANTED],
        "annotations": [{"id": 5, "image_id": image[0], "caption": caption} for image, caption in PAIRS],
    }),
    "karpathy": json.dumps({"images": [
        {"filename": x[0], "imgid": 0, "split": "restval", "sentences": [{"raw": y, "tokens": []} for y in x[3]]}
        for x in WANTED
    ]}),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_however_it_is_saved(layout):
    text = LAYOUTS[layout].replace("\r\n", "\n")
    odd = "\n" + text.replace("\n", "\n\n") + "\n \n"
    for content in (text.encode(), odd.replace("\n", "\r\n").encode("utf-8-sig"), gzip.compress(text.encode("utf-16"))):
        Path("file").write_bytes(content)
        assert read("file") == WANTED


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"]), max_size=20), min_size=1, max_size=4
    )
)
def test_any_caption_survives_a_table_and_json(captions):
    wanted = [("a.jpg", None, "train", [" ".join(each.split()) for each in captions if each.strip()])]
    Path("t.csv").write_text(table([("image", "caption"), *(("a.jpg", each) for each in captions)]))
    assert read("t.csv") == read(write_json("t.json", [{"image": "a.jpg", "captions": captions}])) == wanted


@given(
    st.sampled_from(list(LAYOUTS.values())),
    st.integers(0, 300),
    st.integers(0, 9),
    st.text('{}[]",:\n\t1a', max_size=3),
)
def test_damage_is_read_or_refused_by_name(text, at, size, filler):
    Path("file").write_text(text[:at] + filler + text[at + size :])
    try:
        assert all(isinstance(caption, str) for record in read("file") for caption in record[3])
    except InputError as error:
        assert str(error).startswith("file")


@pytest.mark.parametrize(
    ("lines", "phrases"),
    [
        (["image,caption", "a.jpg,a dog, a cat"], ["line 2", "3 field(s)"]),
        (["image,caption", 'a.jpg,"a dog', "b.jpg,a cat"], ["line 2", "not closed"]),
        (["id,image,caption", '1,a,"a dog', "2,b,a cat"], ["line 2", "not closed"]),
        (["picture,words", "a.jpg,a dog"], ["line 1", "header"]),
        (['{"image": "a.jpg", "caption": "x"}', '{"image": "b.jpg", "caption": 3}'], ["line 2", "must be text"]),
        (['{"image": "a.jpg", "caption": "x"}', '{"image": "b.jpg",'], ["line 2", "not valid JSON"]),
        (['{"image": "a.jpg", "caption": "x", "split": "later"}'], ["line 1", "later"]),
        (['{"caption": "\\ud800"}'], ["line 1", "surrogate"]),
        (["[" * 100_000], ["line 1", "nested"]),
    ],
)
def test_bad_files_are_named(lines, phrases):
    assert call(TINY, "--images . --captions", write("bad", lines)).refused("bad", *phrases)


def test_personality_captions():
    rows = [
        {
            "image_hash": "ab",
            "personality": "Earnest",
            "comment": "x",
            "additional_comments": ["y"],
            "candidates": ["z"],
        },
        {"image_hash": "cd", "personality": "Shy", "comment": "[TIMEOUT]"},
    ]
    assert read(write_json("test.json", rows)) == [
        ("ab", "Earnest (Enthusiastic)", "test", ["x", "y"]),
        ("cd", "Shy", "test", []),
    ]


def test_flickr8k_with_flickrstyle():
    write("Flickr8k.token.txt", ['a.jpg#0\t" One', "b.jpg#0\tTwo"])
    write("Flickr_8k.devImages.txt", ["b.jpg"])
    Path("funny_train.txt").write_bytes(b"ha\xa3\xacha\r\nho\r\n")
    Path("train.p").write_bytes(pickle.dumps(["b.jpg", "a.jpg"], 0))
    assert read("Flickr8k.token.txt", "funny_train.txt") == [
        ("a.jpg", "factual", "train", ['" One']),
        ("b.jpg", "factual", "val", ["Two"]),
        ("b.jpg", "humorous", "val", ["ha ha"]),
        ("a.jpg", "humorous", "train", ["ho"]),
    ]
    Path("train.p").write_bytes(pickle.dumps([Path("a")]))
    with pytest.raises(InputError, match="not just a list of names"):
        read("funny_train.txt")


def test_photos_of_every_kind_look_as_in_a_viewer():
    upright = Image.new("RGB", (16, 8), "white")
    upright.paste((128, 128, 128), (0, 0, 8, 8))
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = upright.convert("RGBA")
    clear.paste((0, 0, 0, 0), (8, 0, 16, 8))
    upright.convert("L").save("grey.png")
    upright.convert("CMYK").save("cmyk.jpg")
    upright.rotate(90, expand=True).save("turned.JPG", exif=exif)
    clear.save("clear.png")
    clear.save("palette.gif")
    Image.fromarray(np.asarray(upright.convert("L")).astype(np.uint16) * 257).save("deep.png")
    found = list_photos(["."])
    assert len(found) == 6
    for photo in found:
        np.testing.assert_allclose(np.asarray(photo.open(), float), np.asarray(upright), atol=3, err_msg=photo.name)
    Path("cut.jpg").write_bytes(Path("cmyk.jpg").read_bytes()[:-60])
    with pytest.raises(UnreadableError):
        Photo(Path("cut.jpg"), "cut.jpg").open()


def test_finding_photos_by_name():
    photos("all/train", 2), photos("all/val", 2)
    Image.new("RGB", (4, 4)).save("all/val/photo1.jpg")
    with zipfile.ZipFile("more.zip", "w") as archive:
        archive.write("all/val/photo1.jpg", "inner/Other.JPG")
        archive.writestr("__MACOSX/inner/other.jpg", "junk")
    album = Album(["all", "more.zip"], Skipped())
    names = "val\\photo1.jpg", "other", "photo0.jpg"
    assert [album.find(each).name for each in names] == ["val/photo1.jpg", "inner/Other.JPG", "train/photo0.jpg"]
    assert album.find("photo0.jpg.1") is album.find("train/other.jpg") is None and not album.skipped.lines()
    assert album.find("elsewhere/other.jpg") is None
    moved = Album(["more.zip"], Skipped())
    assert moved.find("elsewhere/other.jpg") and "in another folder" in moved.skipped.lines()[0]
    with pytest.raises(InputError, match="could be elsewhere"):
        moved.find("yonder/other.jpg")
    with pytest.raises(InputError, match="could be"):
        album.find("photo1.jpg")


def test_an_interrupted_extraction_keeps_its_work_and_new_photos_cost_only_their_own(monkeypatch):
    monkeypatch.setattr(feature_store, "SHARD", 2)
    pixels, done = backbone.Backbone(backbone.fetch("pixels", 2), helpers.CPU), []
    features = pixels.features

    def fill(count, most=99):
        def counted(batch):
            for photo in batch:
                if len(done) == most:
                    raise KeyboardInterrupt
                done.append(photo)
            return features(batch)

        photos("photos", count)
        pixels.features, found = counted, list_photos(["photos"])
        store, keys = feature_store.FeatureStore(parse(), pixels), digests(found, Path("cache"))
        store.fill(dict(zip(keys, found, strict=True)))
        for key, photo in zip(keys, found, strict=True):
            assert np.array_equal(store[key][1], features([pixels.pixels(photo.open())])[1][0])

    with pytest.raises(KeyboardInterrupt):
        fill(5, most=3)
    fill(5)
    assert len(done) == 6
    fill(6)
    assert len(done) == 7
    os.truncate(max(Path("cache").glob("*/*.h5"), key=os.path.getsize), 100)
    fill(6)
    assert len(done) == 9


def test_files_that_spell_a_photo_differently_agree_on_its_split():
    names = photos("data/inner")
    write(
        "data/captions.csv",
        ["image,caption,split", *(f"inner/{x},a photo,{'val' if '0' in x else 'train'}" for x in names)],
    )
    write("data/captions.csv.bak", ["not read"])
    write("data/captions.fun.csv", ["image,caption,style", *(f"{x.upper()},ha ha,fun" for x in names)])
    assert "valid: 2 records of 1 photos" in train("prepare", TINY, "--data_dir data").err
    other = write("other.csv", ["photo1.jpg,a photo"])
    assert "valid: 1 records" in train("prepare", TINY, "--data_dir data --val_captions", other).err


def test_whatever_is_left_out_is_named_and_counted():
    names = photos("photos")
    Path("photos/broken.jpg").write_text("no photo")
    rows = [
        {"image": name, "caption": "a nice photo", "style": "plain", "split": "train"}
        for name in (*names, "broken.jpg", "gone.jpg")
    ]
    rows[0] |= {"split": "val", "style": "odd"}
    rows[1] |= {"dense_captions": ["A nice photo.", "a wall"]}
    rows[3] |= {"split": "val"}
    rows[2] |= {"caption": " "}
    err = train(TINY, "--images photos --run_dir run --captions", write_json("c.json", rows)).err
    for phrase in (
        "1 photo(s) are not in photos: gone.jpg",
        "1 photo(s) cannot be read: broken.jpg",
        "none of plain",
        "repeat a reference",
        "1 record(s) without a caption",
    ):
        assert phrase in err
    assert call(TINY, "--images run --captions c.json").refused("no photo is left")


@pytest.mark.parametrize(
    ("shape", "width"), [((6, 2, 2), None), ((1, 6, 1, 2, 2), 6), ((2, 2, 6), None), ((4, 6), 6), ((6, 4), 6)]
)
def test_regions_in_any_layout(shape, width):
    cells = np.arange(24.0).reshape(4, 6)
    stored = (cells if shape[-1] == 6 else cells.T).reshape(shape)
    assert np.array_equal(feature_files.regions(stored, width), cells)


def prepared_features(ids):
    rng = np.random.default_rng(0)
    found = {str(each): rng.random((2 + each % 3, 6), np.float32) for each in ids}
    Path("att").mkdir(), Path("fc").mkdir()
    for name, cells in found.items():
        np.savez(f"att/{name}.npz", feat=cells)
        np.save(f"fc/{name}.npy", cells.max(0)[:, None, None])
    return found


def test_features_in_every_container():
    found = prepared_features(range(3))
    torch.save(found, "old.pth", _use_new_zipfile_serialization=False)
    with h5py.File("att.h5", "w") as file, lmdb.open("att.lmdb") as database, database.begin(write=True) as writing:
        file.update(found)
        for name in found:
            writing.put(name.encode(), Path(f"att/{name}.npz").read_bytes())
    for source in ("att", "old.pth", "att.h5", "att.lmdb"):
        store = feature_files.FeatureFiles([*found, "9"], parse("--input_att_dir", Path(source)))
        store.fill()
        assert list(store.unreadable) == ["9"]
        assert all(np.array_equal(store[name][1], cells.astype("e")) for name, cells in found.items())
    torch.save({"0": Path("x")}, "code.pth")
    with pytest.raises(InputError, match="not loaded"):
        feature_files.FeatureFiles(["0"], parse("--input_att_dir code.pth")).fill()


def test_the_prepared_files_of_3m_and_of_its_successor_train_alike():
    prepared_features(range(6))
    maps = {"ix_to_word": {"1": "a", "2": "dog", "3": "cat"}, "pix_to_personality": {"1": "Shy", "2": "Bold"}}
    labels, starts = np.array([[1, 2 + each % 2, 0] for each in range(12)], np.uint32), np.arange(1, 13, 2)
    onehot, dense = np.eye(3, dtype=np.uint32)[[1, 2] * 3], np.tile([[3, 0], [0, 0]], (6, 1, 1))
    write_json(
        "talk.json", maps | {"images": [{"id": each, "split": "train" if each < 4 else "val"} for each in range(6)]}
    )
    with h5py.File("all.h5", "w") as file:
        file.update(labels=labels, label_start_ix=starts, label_end_ix=starts + 1, perss_onehot=onehot, dense_cap=dense)
    for split, rows in (("training", slice(4)), ("validation", slice(4, 6))):
        write_json(f"{split}_ids.json", [{"id": each} for each in range(6)[rows]])
        np.save(f"{split}_labels.npy", labels)
        for name, array in (("start", starts), ("end", starts + 1), ("onehot", onehot), ("dense", dense)):
            np.save(f"{split}_{name}.npy", array[rows])
    flags = TINY, "--input_fc_dir fc --input_att_dir att"
    together = "--input_json talk.json --input_label_h5 all.h5 --perss_onehot_h5 all.h5 --densecap_dir all.h5"
    apart = (
        "--input_json training_ids.json --input_label_h5 training_labels.npy "
        "--input_label_start_idx training_start.npy "
        "--input_label_end_idx training_end.npy --perss_onehot_h5 training_onehot.npy --densecap_dir training_dense.npy"
    )
    assert "train: 4 records of 4 photos, 8 captions" in train(*flags, together, "--run_dir one").err
    train(*flags, apart, "--run_dir other --metadata_json", write_json("maps.json", maps))
    helpers.assert_same_run("one", "other")
    stored = helpers.stored("one")
    assert (stored["vocabulary"], stored["styles"], stored["has_dense"]) == (
        ["a", "dog", "cat", "UNK"],
        ["Bold", "Shy"],
        True,
    )
    assert call("eval --model one").json["items"] == 2
    ids = write_json("ids.json", [{"id": 4}, {"id": 77}])
    asked = "predict --model one --style shy --input", ids, flags[1]
    assert call(*asked).refused("no dense captions", "--use_dense_captions false")
    results = map(json.loads, call(*asked, "--use_dense_captions false").lines)
    assert [(each["image_id"], "error" in each) for each in results] == [("4_Shy", False), ("77_Shy", True)]
    assert call("predict --model one --use_dense_captions false --input", ids).refused("--input_att_dir")
    write_json("talk.json", maps | {"images": [{"id": 0}]})
    assert call(*flags, together).refused("all.h5", "each of the 1 images")
