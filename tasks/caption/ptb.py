"""The tokens that caption metrics are computed on: Penn Treebank conventions, lower case, punctuation dropped."""

import functools
import re
import unicodedata

from common.letters import marks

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


@functools.cache
def _token() -> re.Pattern[str]:
    part = f"(?:[dol]'(?=[a-z]{{2}}))?[\\w{marks()}]+"  # o'clock
    return re.compile(
        rf"""
        https?://[^\s"<>()]*[^\s"<>().,!?] | [\w.]+@\w+(?:\.\w+)+ | [\#@][a-z]\w*
        | (?:[a-z]\.){{2,}}(?![a-z]) | (?:{_ABBREVIATIONS})\.(?!\w) | [a-z]\.(?=\s+\S)
        | n't\b | {_CLITIC} | '(?:n'|em\b|til\b|cause\b|\d0s\b|\d\d(?=\s)) | y'(?=all) | c'mon
        | [a-z]+[aeiouy]'(?!s\b|m\b|d\b|re\b|ve\b|ll\b)[aeiou][a-z]*
        | [-+]?\d*(?:[.,:]\d+)+(?:-\w+)* | (?<!\w)[-+]\d+
        | [a-z]\w*(?:[.!?][a-z]\w*)+
        | {part}(?:[-/]{part})*
        | [?!]+ | \.+ | -+ | \*+ | [:;=]-?[()dp\]\[](?!\w)
        | \S
        """,
        re.VERBOSE,
    )


def tokens(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).translate(_PLAIN).lower().replace("&amp;", "&")
    found = _token().findall(_NEGATION.sub(r" \1", _JOINED.sub(r"\1 ", text)))
    return [_spelled(each) for each in found if each.isalnum() or not _DROPPED.fullmatch(each)]


def _spelled(token: str) -> str:
    return BRACKETS.get(token) or token.replace("(", "-lrb-").replace(")", "-rrb-")
