"""Lines of plain text: paragraphs, tables and sections."""

import textwrap
from collections.abc import Iterable, Sequence

INDENT = "  "


def paragraph(text: str, width: int, first: str = INDENT, rest: str | None = None) -> list[str]:
    """Wraps between words only, so that options, names and lists of GPUs can be copied."""
    return textwrap.wrap(
        text,
        width,
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def definitions(entries: Iterable[tuple[str, str]], width: int, indent: str = INDENT) -> list[str]:
    """Terms in one column, and wrapped text beside them."""
    entries = list(entries)
    widest = max((len(term) for term, _ in entries), default=0)
    return [line for term, text in entries for line in paragraph(text, width, f"{indent}{term:<{widest}}  ")]


def table(rows: Sequence[Sequence[str]], alignments: str, gap: str = "  ") -> list[str]:
    """`alignments` has a < or > for each column. An empty column is left out."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        INDENT
        + gap.join(
            f"{cell:{alignment}{width}}"
            for cell, alignment, width in zip(row, alignments, widths, strict=True)
            if width
        ).rstrip()
        for row in rows
    ]


def document(*sections: Sequence[str]) -> str:
    return "\n\n".join("\n".join(section) for section in sections if section)


def titled(title: str, lines: Sequence[str]) -> list[str]:
    """A section, or nothing if it has no lines."""
    return [title, *lines] if lines else []
