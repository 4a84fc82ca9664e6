"""Synthetic demo data: simple English into a made-up language.

That language puts the verb last and adjectives after their nouns, has no articles, and marks number and case by
endings that adjectives and verbs must agree with. So word-for-word translation is not enough.
"""

import random
from pathlib import Path

from common.storage import files

VERSION = 1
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


def _noun_phrase(rng: random.Random, case: str) -> tuple[str, str, bool]:
    noun, plural = rng.choice(list(NOUNS)), rng.random() < 0.4
    adjectives = rng.sample(list(ADJECTIVES), rng.choice([0, 1, 1, 2]))
    ending = ("i" if plural else "a") + case
    source = " ".join(["the", *adjectives, noun + "s" * plural])
    return source, " ".join([NOUNS[noun] + ending, *(ADJECTIVES[each] + ending for each in adjectives)]), plural


def sentence_pair(rng: random.Random) -> tuple[str, str]:
    subject, subject_target, plural = _noun_phrase(rng, "")
    thing, thing_target, _ = _noun_phrase(rng, "m")
    verb, place = rng.choice(list(VERBS)), rng.choice([None, *PLACES])
    source = [subject, verb + "s" * (not plural), thing, *([f"in the {place}"] if place else [])]
    target = [
        *([PLACES[place]] if place else []),
        subject_target,
        thing_target,
        VERBS[verb] + ("ent" if plural else "et"),
    ]
    return " ".join(source), " ".join(target)


def write(cache_dir: Path, pairs: int) -> tuple[str, str]:
    """Make the two text files, unless they are there and sound, and return their paths."""
    paths = [cache_dir / f"nmt-synthetic-{VERSION}-{pairs}.{side}" for side in ("src", "tgt")]
    rng = random.Random(0)
    sides = zip(*(sentence_pair(rng) for _ in range(pairs)), strict=True)
    for path, lines in zip(paths, sides, strict=True):
        content = "".join(f"{line}\n" for line in lines)
        if not path.exists() or path.read_text("utf-8", "replace") != content:
            files.make_folder(cache_dir)
            files.write_text(path, content)
    return str(paths[0]), str(paths[1])
