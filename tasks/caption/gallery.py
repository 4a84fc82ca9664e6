"""One self-contained HTML page of photos and their captions. It has no script, and all the user's text is escaped."""

import base64
import html
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.storage import run_folder
from tasks.caption.photos import UnreadableError
from tasks.caption.requests import Request

THUMBNAIL = 360  # pixels
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.4 system-ui, sans-serif; margin: 1.5em; background: #f3f3f3; color: #222 }
h1 { font-size: 1.4em; margin: 0; overflow-wrap: anywhere }
main { display: grid; gap: 1.2em; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); align-items: start }
figure { margin: 0; padding: .8em; background: white; border-radius: 8px; overflow-wrap: anywhere }
.photo { aspect-ratio: 4 / 3; background: var(--photo) center / contain no-repeat }
.name { color: #666; font-size: 12px; margin-top: .4em }
.references { color: #666; font-size: 13px; margin: 0; padding-left: 1.2em }
.error { color: #b00020 }
p { margin: .5em 0 } b { color: #1f4fd4; margin-right: .5em }
.maps { display: flex; flex-wrap: wrap; gap: 4px; font-size: 12px; text-align: center }
.maps span { width: 70px }
.maps img { display: block; width: 70px; height: 70px; background: var(--photo) center / 100% 100% }
</style>"""


Entry = tuple[Request, Sequence[dict[str, Any]]]  # with a result for each of its styles


def page(entries: Iterable[Entry], model: Path, step: int) -> Iterator[str]:
    """The model is named without its folders, since such a page is passed on."""
    by_photo: dict[str, list[Entry]] = {}
    for entry in entries:
        by_photo.setdefault(entry[0].record.image, []).append(entry)
    in_run = run_folder.is_run(model.parent)
    name = _text(f"{model.resolve().parent.name}/{model.name}" if in_run else model.name)
    yield HEAD
    yield f"<title>Captions by {name}</title>"
    yield f"<h1>Captions by {name}</h1>"
    yield f"<p>{len(by_photo):,} photo(s), captioned by the model after {step:,} updates.</p>"
    yield "<main>"
    for photo_entries in by_photo.values():
        yield from _figure(photo_entries)
    yield "</main>"


def _figure(entries: Sequence[Entry]) -> Iterator[str]:
    first_request, first_results = entries[0]
    name = _text(first_request.record.image)
    thumbnail = None if first_request.photo is None or "error" in first_results[0] else _thumbnail(first_request)
    if thumbnail is None:
        yield "<figure>"
    else:
        yield f'<figure style="--photo: url({thumbnail})">'
        yield f'<div class="photo" role="img" aria-label="{name}"></div>'
    yield f'<figcaption><div class="name">{name}</div>'
    for request, results in entries:
        for result in results:
            yield from _result(result)
        label = _text(f"{request.record.style or ''} reference".strip())
        if references := "".join(f"<li>{label}: {_text(caption)}</li>" for caption in request.record.captions):
            yield f'<ul class="references">{references}</ul>'
    yield "</figcaption></figure>"


def _thumbnail(request: Request) -> str | None:
    try:
        image = request.open()
    except UnreadableError:  # as when less memory is free than at its first reading
        return None
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    return _data(image, "jpeg")


def _result(result: dict[str, Any]) -> Iterator[str]:
    style = f"<b>{_text(result['style'])}</b>" if result["style"] else ""
    if "error" in result:
        yield f'<p class="error">{style}{_text(result["error"])}</p>'
        return
    yield from (f"<p>{style}{_text(caption)}</p>" for caption in (result["caption"], *result.get("alternatives", ())))
    maps = [(look["word"], _veil(look["weights"])) for look in result.get("attention", ())]
    if shown := [f'<span><img alt="" src="{veil}">{_text(word)}</span>' for word, veil in maps if veil]:
        yield f'<div class="maps">{"".join(shown)}</div>'


def _veil(weights: Sequence[float]) -> str | None:
    """Black, and the clearer the more a cell is looked at. None for regions that form no grid."""
    from PIL import Image

    side = math.isqrt(len(weights))
    if side**2 != len(weights):
        return None
    opacity = 220 * (1 - np.reshape(weights, (side, side)) / max(weights))
    return _data(Image.fromarray(np.dstack([0 * opacity, opacity]).astype(np.uint8)), "png")


def _text(value: str) -> str:
    return html.escape(value.encode(errors="replace").decode())  # a file's name may hold any bytes


def _data(image: Any, kind: str) -> str:
    content = io.BytesIO()
    image.save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
