"""What belongs to a word."""

import functools
import unicodedata


@functools.cache
def marks() -> str:
    """Combining marks, for a character class. `\\w` alone would cut Hindi or Thai words at their vowel signs."""
    return "".join(each for each in map(chr, range(0x300, 0x2000)) if unicodedata.category(each).startswith("M"))
