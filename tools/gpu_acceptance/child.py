"""Runs a command under a deadline, and records whatever came of it."""

import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any

PASSED, FAILED, TIMED_OUT, NOT_RUN = "passed", "failed", "timed out", "not run"
GRACE_S = 2.0  # after each of SIGTERM and SIGKILL

_KEPT_CHARACTERS = 20_000
_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# Ranks that a launcher starts get these too. With a safe path, a clone's sources, which lack the native
# module, do not hide the installed package.
_FOR_PYTHON = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


def run(command: Sequence[str], limit_s: float) -> dict[str, Any]:
    """JSON values on standard output go under `results`, so a step cut short keeps its earlier ones."""
    began, exit_status = time.monotonic(), None
    with TemporaryFile() as output, TemporaryFile() as errors:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env={"NCCL_DEBUG": "WARN"} | os.environ | _LOOPBACK_ONLY | _FOR_PYTHON,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                exit_status = process.wait(limit_s)
        finally:
            _end(process)
        results, rest = _split_json(_text(output))
        return {
            "status": TIMED_OUT if exit_status is None else FAILED if exit_status else PASSED,
            "command": shlex.join(command),
            "exit_status": exit_status,
            "time_s": round(time.monotonic() - began, 1),
            "limit_s": round(limit_s, 1),
            "results": results,
            "output": rest[-_KEPT_CHARACTERS:],
            "errors": _text(errors)[-_KEPT_CHARACTERS:],
        }


def _end(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM first, which torchrun passes on to its ranks. A process stuck in the driver is left behind."""
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, ending)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _split_json(text: str) -> tuple[list[Any], str]:
    """The objects that start a line, and the text around them, such as NCCL's log."""
    objects, others = [], []
    while text:
        if text.startswith("{"):
            with suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(text)
                objects.append(value)
                text = text[end:].lstrip("\n")
                continue
        line, _, text = text.partition("\n")
        others.append(line)
    return objects, "\n".join(others)
