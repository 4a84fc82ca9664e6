"""What belongs to a word, as members of a character class of the `regex` package."""

# Scripts with no spaces between words. SA is Thai, Lao, Khmer, Burmese and their kin.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Tibetan}\p{Line_Break=SA}"
# The soft hyphen, joiners and direction marks: unseen, and no end of a word. The zero-width space is one.
INVISIBLE = r"\p{Word_Break=Format}\u200c\u200d"
