"""What commands print. Results go to standard output, and everything else to standard error."""

import json
import os
import shutil
import signal
import sys
from collections.abc import Mapping
from typing import TextIO

import typer

from p2ptree.errors import Error

_NARROWEST, _WIDEST = 60, 100
_TREE_IN_ASCII = str.maketrans("│├└─", "||`-")


def columns() -> int:
    """The width for text: the terminal's, within what reads well in a bug thread."""
    return min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)


def show(text: str) -> None:
    """Prints a result. If the reader has gone, as `head` does, the command ends quietly."""
    try:
        _write(sys.stdout, text)
    except OSError as error:
        # Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(128 + signal.SIGPIPE) from None
        raise Error(f"cannot write the output: {error.strerror}.") from None


def show_json(document: Mapping[str, object]) -> None:
    show(json.dumps(document, indent=2))


def tell(text: str) -> None:
    """Prints progress or a remark, which must stay out of `--json` output."""
    _write(sys.stderr, text)


def complain(message: str) -> None:
    tell(f"p2ptree: {message}")


def _write(stream: TextIO | None, text: str) -> None:
    """Control characters are spelled out, so that no file or GPU name can steer the terminal."""
    if stream is None:  # closed before Python started
        return
    from p2ptree.topology.wording import printable

    text = "\n".join(printable(line, sys.maxsize) for line in text.split("\n"))
    encoding = stream.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_TREE_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=stream, flush=True)
