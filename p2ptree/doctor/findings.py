"""What a check concludes."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

Status = Literal["fault", "warning", "unknown", "ok"]
GRAVEST_FIRST: tuple[Status, ...] = ("fault", "warning", "unknown", "ok")


class Remedy(NamedTuple):
    text: str = ""
    commands: Sequence[str] = ()  # lines to paste, which hold no text from a file or a driver


NO_REMEDY = Remedy()


class Finding(NamedTuple):
    """`unknown` says that the check could not be made. It never stands for `ok`."""

    status: Status
    cause: str
    gpus: Sequence[int] = ()  # numbered as the topology is
    evidence: Sequence[str] = ()
    remedy: Remedy = NO_REMEDY
    check: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {
            "check": self.check,
            "status": self.status,
            "gpus": list(self.gpus),
            "cause": self.cause,
            "evidence": list(self.evidence),
            "remedy": "\n".join([self.remedy.text, *self.remedy.commands]),
            "commands": list(self.remedy.commands),
        }


def or_else(findings: Iterable[Finding], otherwise: Finding) -> list[Finding]:
    return list(findings) or [otherwise]
