"""Saves reports and plans. A file's suffix chooses its format."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from p2ptree.errors import InputError
from p2ptree.report.summary import Summary
from p2ptree.report.text import report_text
from p2ptree.topology.wording import printable

REPORT_SUFFIXES = (".html", ".svg", ".json", ".txt")


def check_destination(path: str, suffixes: Sequence[str], sources: Sequence[str]) -> None:
    """Refuses, before any work is done, a name of no known format or that of an input."""
    if Path(path).suffix.lower() not in suffixes:
        endings = " or ".join(filter(None, (", ".join(suffixes[:-1]), suffixes[-1])))
        raise InputError(f"--output {printable(path)}: unknown format. End the file's name in {endings}.")
    if os.path.exists(path) and any(
        os.path.exists(each) and os.path.samefile(each, path) for each in sources
    ):
        raise InputError(f"--output {printable(path)} is also an input. Choose another name.")


def save_report(path: str, summary: Summary) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".json":
        save_json(path, summary.to_dict())
    elif suffix == ".txt":
        _save(path, report_text(summary))
    else:
        from p2ptree.report import markup

        _save(path, markup.svg(summary) if suffix == ".svg" else markup.html(summary))


def save_json(path: str, document: Mapping[str, object]) -> None:
    _save(path, json.dumps(document, indent=2))


def _save(path: str, text: str) -> None:
    try:
        Path(path).write_text(text + "\n", encoding="utf-8")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot write {printable(path)}: {cause}. Choose another --output.") from None
