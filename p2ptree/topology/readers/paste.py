"""Undoes what terminals, browsers, mail and logs do to a tool's output."""

import html
import re
import unicodedata

from p2ptree.topology.wording import printable

# A colour code, with its escape character intact, spelled out or lost.
_COLOUR = re.compile(
    r"\x1b\[[0-9;?]{0,30}[A-Za-z]|\x1b\(B|(?:\^\[|\\x1b|\\033|\\u001b|\\e|ESC|[\u241b\u2190\ufffd?])?\[[0-9;]{1,12}m",
    re.IGNORECASE,
)
_ESCAPED_TAB = re.compile(r"\\t(?:GPU| X)", re.IGNORECASE)
_CELL_BREAK = re.compile(r"</t[dh]>\s{0,80}(?:<t[dh]\b[^<>]{0,200}>)?", re.IGNORECASE)
_LINE_BREAK = re.compile(r"<br ?/?>|</(?:p|tr|div|li)>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?[0-9A-Za-z]{1,8};")
_INVISIBLE = re.compile("[\x00\ufeff\u200b-\u200f\u2060\xad]")
_SPACE = re.compile("\xc2\xa0|\ufffd")  # a non-breaking space, read in the wrong encoding
_MIXED_CASE = "GeForce Tesla Quadro Ti Ada Generation Blackwell Server Workstation Edition".split()  # noqa: SIM905


def clean_lines(text: str) -> list[str]:
    """The lines that are not blank. Prefixes stay: each reader looks for its own patterns within a line."""
    if _ESCAPED_TAB.search(text):  # a string as JSON or Python prints it
        text = text.replace("\\t", "\t").replace("\\r", "\r").replace("\\n", "\n")
    text = _LINE_BREAK.sub("\n", _CELL_BREAK.sub("\t", text))
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    text = _SPACE.sub(" ", _INVISIBLE.sub("", _COLOUR.sub("", text)))
    return [line for line in unicodedata.normalize("NFKC", text).splitlines() if line and not line.isspace()]


def model_name(text: str) -> str | None:
    """A GPU's name, with the maker's capitals if it has lost them."""
    name = " ".join(text.split())
    if name.islower() and name.startswith(("nvidia", "tesla", "geforce", "quadro")):
        spellings = {word.upper(): word for word in (*_MIXED_CASE, "PCIe")}
        name = " ".join(spellings.get(word, word) for word in name.upper().split())
    return printable(name) or None


def bytes_per_s(figure: str, unit: float = 1e9) -> float | None:
    """A printed speed, or None if it is no speed that a link could have."""
    try:
        speed = float(figure.replace(",", ".")) * unit
    except ValueError:
        return None
    return float(round(speed)) if 1 <= speed <= 1e15 else None
