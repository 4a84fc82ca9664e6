"""The tokens that caption metrics are computed on: Penn Treebank conventions, lower case, punctuation dropped.

Beyond those conventions, a letter of a script without spaces is a token, and other scripts' punctuation is dropped too.
"""

import re
import unicodedata

import regex

from common.data.letters import INVISIBLE, UNSPACED

_ABBREVIATIONS = (
    "mr mrs ms dr drs prof st ste mt ft jr sr vs etc inc co corp ltd bros ave blvd rd gov sen rep gen col lt sgt capt "
    "rev dept jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri est al sq calif"
).replace(" ", "|")
_PLAIN = str.maketrans({
    "\u2018": "`", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u00ab": '"', "\u00bb": '"',
    "\u2013": " -- ", "\u2014": " -- ", "\u2026": " ... ", "\u00ad": None,
})  # fmt: skip
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_DROPPED = re.compile(r"['`\"]+|[?!,:;]|-+|\.+")
_JOINED = re.compile(r"\b(can(?=not\b)|gon(?=na\b)|wan(?=na\b)|got(?=ta\b)|lem(?=me\b)|gim(?=me\b))")
_NEGATION = re.compile(r"(?<=[a-z])(n't)\b")
_CLITIC = r"'(?:s|m|d|re|ve|ll)\b"
_PART = r"(?:[dol]'(?=[a-z]{2}))?[\p{L}\p{N}\p{M}_\u200c\u200d]+"  # o'clock
_TOKEN = regex.compile(
    rf"""
    https?://[^\s"<>()]*[^\s"<>().,!?] | [\w.]+@\w+(?:\.\w+)+ | [\#@][a-z]\w*
    | (?:[a-z]\.){{2,}}(?![a-z]) | (?:{_ABBREVIATIONS})\.(?!\w) | [a-z]\.(?=\s+\S)
    | n't\b | {_CLITIC} | '(?:n'|em\b|til\b|cause\b|\d0s\b|\d\d(?=\s)) | y'(?=all) | c'mon
    | [a-z]+[aeiouy]'(?!s\b|m\b|d\b|re\b|ve\b|ll\b)[aeiou][a-z]*
    | [-+]?\d*(?:[.,:]\d+)+(?:-\w+)* | (?<!\w)[-+]\d+
    | [a-z]\w*(?:[.!?][a-z]\w*)+
    | {_PART}(?:[-/]{_PART})*
    | [?!]+ | \.+ | -+ | \*+ | [:;=]-?[()dp\]\[](?!\w)
    | \S
    """,
    regex.VERBOSE,
)
UNSPACED_LETTER = regex.compile(rf"[{UNSPACED}]\p{{M}}*")
_UNSEEN = regex.compile(rf"(?![\u200c\u200d])[{INVISIBLE}]")  # the joiners are a part of Persian spelling
_OTHER_PUNCTUATION = regex.compile(
    r"(?!\p{ASCII})[\p{Terminal_Punctuation}\p{Quotation_Mark}\p{Ps}\p{Pe}\u00bf\u00a1\u30fb\u0f0b]"
)


def letters_apart(text: str) -> str:
    """With spaces round each letter of a script that has none, and without what cannot be seen."""
    return UNSPACED_LETTER.sub(r" \g<0> ", _UNSEEN.sub("", text).replace("\u200b", " "))


def tokens(text: str, any_script: bool = True) -> list[str]:
    text = unicodedata.normalize("NFC", text).translate(_PLAIN).lower().replace("&amp;", "&")
    text = " ".join(text.split())
    if any_script and not text.isascii():
        text = _OTHER_PUNCTUATION.sub(" ", letters_apart(text))
    pieces = _TOKEN.findall(_NEGATION.sub(r" \1", _JOINED.sub(r"\1 ", text)))
    return [_spelled(piece) for piece in pieces if piece.isalnum() or not _DROPPED.fullmatch(piece)]


def _spelled(token: str) -> str:
    return BRACKETS.get(token) or token.replace("(", "-lrb-").replace(")", "-rrb-")
