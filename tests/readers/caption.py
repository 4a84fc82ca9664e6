import helpers

from common.data.skipped import Skipped
from readers.sample import Reader, lines
from tasks.caption import layouts, predictions
from tasks.caption.columns import Options
from tasks.caption.records import merged


def captions(path):
    return [(x.image, x.style, x.split, x.captions) for x in merged(layouts.Reader(Options(), Skipped()).read([path]))]


def predicted(path):
    references = [str(helpers.write("references.csv", [TABLE]))]
    found, records, _ = predictions.paired([path], references, Options(), split="all")
    return found, [each.image for each in records]


TABLE = 'image,style,split,caption\na.jpg,humorous,train,"A dog, at a café"\nb.jpg,romantic,val,Two cats\n'


PHOTOS = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]


READERS = {
    "captions.csv": Reader(captions, TABLE),
    "captions.jsonl": Reader(
        captions,
        lines(*({"image": f"{x}.jpg", "style": "wry", "split": "val", "captions": ["A café", x]} for x in "ab")),
    ),
    "Flickr8k.token.txt": Reader(captions, 'a.jpg#0\tA dog , at a café .\na.jpg#1\t" Two " cats\nb.jpg#0\tA hill\n'),
    "coco.json": Reader(
        captions, lines({"images": PHOTOS, "annotations": [{"image_id": x, "caption": "A café"} for x in (1, 2)]})
    ),
    "karpathy.json": Reader(
        captions, lines({"images": [{"filename": "a.jpg", "split": "restval", "sentences": [{"raw": "A café"}]}]})
    ),
    "personality.json": Reader(captions, lines([{"image_hash": "0a1", "personality": "Wry", "comment": "A café"}])),
    "predictions.csv": Reader(predicted, 'image_id,caption,error\na.jpg,"a dog, a café",\nb.jpg,,not found\n'),
    "lists.csv": Reader(captions, "image,captions,set\na.jpg,\"['A café' 'A dog, wet']\",train\nb.jpg,['Cats'],test\n"),
    "predictions.json": Reader(predicted, lines([{"image_id": f"{x}.jpg", "caption": "a café"} for x in "ab"])),
}
