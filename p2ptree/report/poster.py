"""Stacks the parts of the SVG picture from the top down, which a browser does for the page."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from p2ptree.report.findings import Finding
from p2ptree.report.lettering import code_width, text_width, wrapped
from p2ptree.report.sketch import Sketch

MARGIN = 24
_NARROWEST = 720
_WIDEST_FOR_A_COMMAND = 1200
_GAP = 8
_MOST_ROWS_OF_SKETCHES = 2
_BADGE_COLUMN = 76

Style = Literal["title", "heading", "body", "aside"]
# Font size, line height and weight. The sizes are those of picture.css.
_STYLES: dict[Style, tuple[int, int, bool]] = {
    "title": (18, 25, True),
    "heading": (14, 22, True),
    "body": (13, 19, False),
    "aside": (12, 18, False),
}
_CODE_SIZE = 12


class Text(NamedTuple):
    x: float
    y: float
    style: str
    text: str
    squeezed_to: float | None = None


class Poster:
    def __init__(self, drawing_width: float, findings: Sequence[Finding]) -> None:
        commands = (code_width(command, _CODE_SIZE) for finding in findings for command in finding.commands)
        for_commands = min(max(commands, default=0) + _BADGE_COLUMN + 2 * MARGIN + 1, _WIDEST_FOR_A_COMMAND)
        self.width = max(_NARROWEST, drawing_width + MARGIN, for_commands)
        self.height = MARGIN - 6.0
        self.texts: list[Text] = []
        self.sketches: list[tuple[float, float, float, Sketch]] = []  # x, y, the height of its row
        self.badges: list[tuple[float, float, str]] = []
        self.keys: list[tuple[float, float, str, str]] = []

    def skip(self, height: float) -> float:
        """Leaves room, and returns where it starts."""
        self.height += height
        return self.height - height

    def write(self, style: Style, text: str, indent: float = 0) -> None:
        size, line_height, bold = _STYLES[style]
        for line in wrapped(text, self.width - 2 * MARGIN - indent, size, bold):
            self.texts.append(Text(MARGIN + indent, self.skip(line_height) + line_height / 2, style, line))

    def add_key(self, entries: Sequence[tuple[str, str]]) -> None:
        """Samples of line, each named by its class, with their meanings."""
        x = self.width
        for sample, meaning in entries:
            width = 32 + text_width(meaning, 12)
            if x + width > self.width - MARGIN:
                x = MARGIN
                self.skip(20)
            self.keys.append((x, self.height - 10, sample, meaning))
            x += width + _GAP

    def add_sketches(self, sketches: Sequence[Sketch]) -> int:
        """Places as many as fit in a few rows, and returns how many that is."""
        waiting = list(sketches)
        for _ in range(_MOST_ROWS_OF_SKETCHES):
            row: list[tuple[float, Sketch]] = []
            x = float(MARGIN)
            while waiting and x + waiting[0].width <= self.width - MARGIN:
                row.append((x, waiting.pop(0)))
                x += row[-1][1].width + _GAP
            if row:
                height = max(sketch.height for _, sketch in row)
                top = self.skip(height + _GAP)
                self.sketches += [(left, top, height, sketch) for left, sketch in row]
        return len(sketches) - len(waiting)

    def add_finding(self, finding: Finding) -> None:
        self.badges.append((MARGIN, self.height + 10, finding.kind))
        self.write("body", finding.text, _BADGE_COLUMN)
        room = self.width - 2 * MARGIN - _BADGE_COLUMN
        for command in finding.commands:
            # A command stays on one line, so that it can be copied.
            squeezed_to = room if code_width(command, _CODE_SIZE) > room else None
            self.texts.append(Text(MARGIN + _BADGE_COLUMN, self.skip(19) + 10, "code", command, squeezed_to))
        self.skip(6)
