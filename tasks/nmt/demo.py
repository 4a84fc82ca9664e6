"""Synthetic demo data: simple English into a made-up language.

That language puts the verb last and adjectives after their nouns, has no articles, and marks number and case by
endings that adjectives and verbs must agree with. So word-for-word translation is not enough.
"""

import random
from collections.abc import Sequence
from pathlib import Path

from common.data import cache
from common.storage import files

NOUNS = {
    "dog": "kuron", "cat": "mishel", "bird": "pavel", "horse": "tarin", "farmer": "goren", "teacher": "sabil",
    "girl": "lunem", "boy": "dorik", "robot": "zekan", "sailor": "marun", "baker": "fornel", "lion": "rasim",
}  # fmt: skip
ADJECTIVES = {
    "small": "tin", "big": "grom", "red": "ruz", "green": "vel", "old": "sen", "young": "nov", "happy": "lir",
    "quiet": "shum",
}  # fmt: skip
VERBS = {
    "see": "vid", "follow": "sekt", "help": "aud", "find": "trov", "like": "am", "call": "vok", "greet": "salt",
    "paint": "pikt",
}  # fmt: skip
PLACES = {"garden": "hortu", "river": "flumu", "market": "bazaru", "forest": "silvu", "city": "urbu"}


def _noun_phrase(rng: random.Random, case_ending: str) -> tuple[str, str, bool]:
    """In English, in the made-up language, and whether it is plural."""
    noun = rng.choice(list(NOUNS))
    is_plural = rng.random() < 0.4
    adjectives = rng.sample(list(ADJECTIVES), rng.choice([0, 1, 1, 2]))
    source = ["the", *adjectives, f"{noun}s" if is_plural else noun]
    number_ending = "i" if is_plural else "a"
    stems = [NOUNS[noun], *(ADJECTIVES[adjective] for adjective in adjectives)]
    target = [stem + number_ending + case_ending for stem in stems]
    return " ".join(source), " ".join(target), is_plural


def sentence_pair(rng: random.Random) -> tuple[str, str]:
    """Such as "the dogs see the red cat" and "kuroni mishelam ruzam vident"."""
    source_subject, target_subject, is_plural = _noun_phrase(rng, case_ending="")
    source_object, target_object, _ = _noun_phrase(rng, case_ending="m")
    verb = rng.choice(list(VERBS))
    source_verb = verb if is_plural else f"{verb}s"
    target_verb = VERBS[verb] + ("ent" if is_plural else "et")
    source = f"{source_subject} {source_verb} {source_object}"
    target = f"{target_subject} {target_object} {target_verb}"
    place = rng.choice([None, *PLACES])
    if place:
        return f"{source} in the {place}", f"{PLACES[place]} {target}"
    return source, target


def write(cache_dir: Path, pairs: int) -> tuple[str, str]:
    """Make the source and the target file, unless they are there and sound, and return their paths."""
    rng = random.Random(0)
    sources, targets = zip(*(sentence_pair(rng) for _ in range(pairs)), strict=True)
    stem = f"nmt-synthetic-{pairs}-{cache.key_of([sources, targets])}"  # an edited generator gets files of its own
    return _write_lines(cache_dir / f"{stem}.src", sources), _write_lines(cache_dir / f"{stem}.tgt", targets)


def _write_lines(path: Path, lines: Sequence[str]) -> str:
    content = "".join(f"{line}\n" for line in lines)
    if not path.exists() or path.read_text("utf-8", "replace") != content:
        files.make_folder(path.parent)
        files.write_text(path, content)
    return str(path)
