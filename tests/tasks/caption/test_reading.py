"""Tables, odd photos and other scripts' text are read as their authors mean them."""

import csv
import io
import json
import struct
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from caption_helpers import TINY, call, photos, train, write_json
from helpers import write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.cli.errors import InputError
from common.data.skipped import Skipped
from tasks.caption import layouts, predictions, ptb, text
from tasks.caption import photos as photo_files
from tasks.caption.columns import Options
from tasks.caption.photos import Photo
from tasks.caption.records import merged

CAPTIONS = st.lists(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"]) | st.sampled_from("'\",\\ ="), max_size=20)
    .map(lambda caption: " ".join(caption.split()))
    .filter(bool),
    min_size=1,
    max_size=4,
)


def read(lines, **options):
    records = merged(layouts.Reader(Options(**options), Skipped()).read([write("file", lines)]))
    return [(record.image, record.captions) for record in records]


def opened(name):
    return np.asarray(Photo(Path(name), name).open(), float)


@given(CAPTIONS, st.sampled_from([str, lambda captions: str(np.array(captions, object)), json.dumps]))
def test_a_cell_may_hold_a_list_as_python_numpy_or_json_writes_it(captions, spell):
    table = io.StringIO()
    csv.writer(table).writerows([("image", "captions"), ("a.jpg", spell(captions))])
    assert read([table.getvalue()]) == [("a.jpg", captions)]


@given(CAPTIONS, st.sampled_from(["p.csv", "p.tsv.gz", "p.json"]))
def test_predictions_are_read_as_they_were_written(captions, name):
    predictions.write(name, [{"image_id": f"{n}.jpg", "caption": caption} for n, caption in enumerate(captions)])
    assert [x.caption for x in predictions.read(name, Options(encoding="cp1252"), Skipped())] == captions


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        (
            ["image_hash\tcomment", 'h1\t"Wow, a dog', "h2\tA cat", 'h3\tA 12" pizza'],
            [("h1", ['"Wow, a dog']), ("h2", ["A cat"]), ("h3", ['A 12" pizza'])],
        ),
        (["image_hash\tcomment", 'h1\t"Wow', 'h2\tA 12"'], [("h1", ['"Wow']), ("h2", ['A 12"'])]),
        (["image,caption", "IMG #1,a dog", "IMG #2,a cat"], [("IMG #1", ["a dog"]), ("IMG #2", ["a cat"])]),
        (["a.jpg#zhc#0 一只 白猫", "a.jpg#zhc#1 猫", "7#zhb#0 狗"], [("a.jpg", ["一只 白猫", "猫"]), ("7", ["狗"])]),
        (["My photos", "", "Photo;Caption", "a.jpg;a dog, wet"], [("a.jpg", ["a dog, wet"])]),
        (['image,caption\ra.jpg,photo\rb.jpg,"one\rYes, two"'], [("a.jpg", ["photo"]), ("b.jpg", ["one Yes, two"])]),
    ],
)
def test_tables_that_people_have(lines, wanted):
    assert read(lines) == wanted


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["image_name| comment_number| comment", "1.jpg| 0| Cats", "1.jpg| 1   A cat"], "line 3: has 2 field"),
        (["image,caption,caption", "a.jpg,x,y,z"], "line 2: has 4 field"),
        (["a dog,a.jpg"], "line 1: expected a header"),
        (["a.jpg#0\ta dog", "a.jpg#1\ta cat\tchecked"], "line 2: expected"),
        (["image,words", "a.jpg,a dog"], "words with --caption_column"),
        (["image,caption,set,source", "a.jpg,a dog,train,val"], "--split_column"),
        (["image,caption,set", "a.jpg,x,train", "b.jpg,x,test", "c.jpg,x,tset"], "line 4: the split 'tset'"),
    ],
)
def test_tables_that_could_be_misread_are_refused(lines, cause):
    with pytest.raises(InputError, match=cause):
        read(lines)


def test_flags_say_which_column_is_what_and_the_log_says_how_each_was_taken():
    splits = "train", "train", "dev", "test"
    lines = [f"{name},a dog,{split},funny" for name, split in zip(photos("photos", 4), splits, strict=True)]
    flags = "prepare", TINY, "--images photos --captions", write("c.csv", ["image,caption,set,tone", *lines])
    err = train(*flags).err
    assert "`set` as the split; not used: tone" in err and "train: 2 records" in err
    write("c.csv", ["Bild,Mein Text,set,tone", *lines])
    assert call(*flags).refused("--image_column")
    named = "--image_column bild --caption_column mein-text --style_column"
    assert "1 styles: funny" in train(*flags, named, "tone").err
    assert call(*flags, named, "mood").refused("--style_column mood", "tone")


def test_an_encoding_is_for_the_users_files_and_not_for_our_predictions():
    Path("excel.csv").write_bytes("File Name,Description\r\nIMG_1.JPG,It\u2019s a café.\r\n".encode("cp1252"))
    Path("p.json").write_bytes('{"image_id": "IMG_1.JPG", "caption": "it\'s a café"}'.encode())
    assert call("score --input p.json --reference excel.csv").refused("line 2", "--encoding")
    for name in ("p.json", "excel.csv"):
        assert call("score --reference excel.csv --encoding cp1252 --input", name).json["ROUGE_L"] == pytest.approx(1)


def test_predict_writes_a_table_that_score_reads_and_says_what_memory_did_not_hold():
    references = write_json("c.json", [{"image": name, "caption": "a dog"} for name in photos("photos", 3)])
    train(TINY, "--images photos --run_dir run --max_steps 1 --captions", references)
    with mock.patch.object(photo_files, "upright_rgb", side_effect=[MemoryError, *[Image.new("RGB", (4, 4))] * 2]):
        train("predict --model run --input photos --output new.csv")
    with Path("new.csv").open(newline="") as file:
        assert ["memory" in row["error"] for row in csv.DictReader(file)] == [True, False, False]
    assert call("score --input new.csv --reference", references).json["n"] == 3


@pytest.mark.parametrize(("kind", "white"), [("f", 1), ("f", 255), ("i", 255), ("i", 65535), ("i", 1 << 20)])
def test_photos_of_32_bits_look_as_in_a_viewer(kind, white):
    grey = np.linspace(0, 255, 64).reshape(8, 8)
    Image.fromarray((grey / 255 * white).astype(kind)).save("deep.tif")
    np.testing.assert_allclose(opened("deep.tif")[:, :, 0], grey, atol=1.5)


def test_odd_metadata_does_not_cost_a_photo():
    def field(tag, kind, count, value):
        return struct.pack("<HHI4s", tag, kind, count, value)

    turned, resolution_as_text = field(0x0112, 3, 1, b"\6"), field(0x011A, 2, 3, b"72")
    blocks = b"II*\0\x08\0\0\0\2\0" + turned + resolution_as_text + bytes(4), b"http://ns.adobe.com/xap/1.0/\0"
    for block, shape in zip(blocks, [(16, 8, 3), (8, 16, 3)], strict=True):
        Image.new("RGB", (16, 8)).save("odd.jpg", exif=b"Exif\0\0" + block)
        assert opened("odd.jpg").shape == shape


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone(orientation):
    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("turned.png", "turned.tif"):
        Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3)).save(name, exif=exif)
        assert np.array_equal(opened(name), ImageOps.exif_transpose(Image.open(io.BytesIO(Path(name).read_bytes()))))


@pytest.mark.parametrize(
    "caption",
    [
        "一个男孩穿着t恤 在玩",
        "白い犬がボールを追う",
        "สุนัข 2 ตัว วิ่งเล่น",
        "كَلْبٌ يركض في الحديقة",
        "سگ می\u200cدود",
        "एक कुत्ता दौड़ रहा है",
        "c'est l'été qu'il aime aujourd'hui",
        "ein großer hund läuft 3,5 km",
    ],
)
@pytest.mark.parametrize("rm_punc", [False, True])
def test_text_in_any_script_becomes_words_and_the_same_text_again(caption, rm_punc):
    words = text.words_of(caption, rm_punc)
    assert len(words) > 1 and text.text_of(words) == caption


def test_punctuation_of_any_script_is_written_in_place_and_not_scored():
    for caption in ("猫在睡觉。", "هل هذا كلب؟", "¿es un perro?", "ein „hund“ bellt", 'a "big" dog'):
        assert text.text_of(text.words_of(caption, False)) == caption
        assert all(token.isalpha() for token in ptb.tokens(caption))
    assert ptb.tokens("一只 白猫") == ptb.tokens("一只白猫。") == list("一只白猫")
    assert text.words_of("bad\u00adger l\u2019eau", False) == ["badger", "l'eau"]


def test_a_model_of_format_1_keeps_its_tokens():
    assert text.words_of("L'eau 一只猫。", False, any_script=False) == ["l", "'", "eau", "一只猫", "。"]
    assert text.text_of(["l", "'", "eau", "一只", "猫"], any_script=False) == "l ' eau 一只 猫"
