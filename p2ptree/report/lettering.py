"""Fits text into a picture, whose reader's fonts are unknown.

Widths are those of a wide sans-serif face such as DejaVu Sans or Verdana, so that any usual one fits.
"""

from unicodedata import east_asian_width

_EMS = {
    character: ems
    for characters, ems in (
        (" ijlI.,:;'|·J", 0.33),
        ("frt()[]!/\\-", 0.42),
        ('abcdeghknopqsuvxyz0123456789_?*$`{}"', 0.64),
        ("ABCEFKLPRSTVXYZ", 0.7),
        ("wDGHNOQU&#+<=>^~", 0.84),
    )
    for character in characters
}
_BOLD = 1.15
_MONOSPACE_EMS = 0.61


def text_width(text: str, size: float, bold: bool = False) -> float:
    ems = sum(_EMS.get(character) or _other_ems(character) for character in text)
    return ems * size * (_BOLD if bold else 1.0)


def _other_ems(character: str) -> float:
    return 1.3 if east_asian_width(character) in "WF" else 1.0


def code_width(text: str, size: float) -> float:
    return size * sum(_MONOSPACE_EMS if each.isascii() else _other_ems(each) for each in text)


def shortened(text: str, width: float, size: float, bold: bool = False) -> str:
    """The text, or as much of its start as fits with an ellipsis."""
    if text_width(text, size, bold) <= width:
        return text
    return _fitting_start(text, width - text_width("…", size, bold), size, bold).rstrip() + "…"


def wrapped(text: str, width: float, size: float, bold: bool = False) -> list[str]:
    """Lines that break between words, and inside a word only if it is longer than a line."""
    lines = []
    while text:
        line = _fitting_start(text, width, size, bold)
        if len(line) < len(text) and " " in text[1 : len(line) + 1]:
            line = text[: text.rindex(" ", 1, len(line) + 1)]
        lines.append(line)
        text = text[len(line) :].lstrip(" ")
    return lines


def _fitting_start(text: str, width: float, size: float, bold: bool) -> str:
    """Never empty, so that wrapping always advances."""
    for position, character in enumerate(text):
        width -= text_width(character, size, bold)
        if width < 0:
            return text[: max(position, 1)]
    return text
