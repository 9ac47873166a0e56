"""Splits PTX into variables, functions and statements."""

import re
from collections.abc import Iterator
from typing import NamedTuple


class UnsupportedPtx(Exception):
    """PTX that the translator does not model."""


class Variable(NamedTuple):
    name: str
    space: str  # global, const, shared, local or param
    type: str
    size: int  # 0 for dynamic shared memory
    alignment: int
    initial: list[str]


class Statement(NamedTuple):
    """An instruction or declaration without its semicolon, a label with its colon, or a brace."""

    line: int
    text: str


class Function(NamedTuple):
    name: str
    results: list[Variable]
    parameters: list[Variable]
    max_threads: int  # 0 if it sets no limit
    body: str
    line: int

    def statements(self) -> Iterator[Statement]:
        line, counted = self.line, 0
        for match in _STATEMENT.finditer(self.body):
            line += self.body.count("\n", counted, match.start())
            counted = match.start()
            yield Statement(line, " ".join(match[0].rstrip(";").split()))


class Module(NamedTuple):
    variables: dict[str, Variable]
    functions: dict[str, Function]


_IGNORED = re.compile(r"//[^\n]*|^[ \t]*\.(?:version|target|address_size|file|loc)\b[^\n]*", re.MULTILINE)
_STATEMENT = re.compile(r"[{}]|[\w$]+\s*:(?!:)|[^\s;][^;]*;")
_FUNCTION = re.compile(
    r"\.(?:entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<limits>[^{;]*)(?P<end>[{;])"
)
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?"
    r"\.(?P<type>[a-z]+(?P<bits>\d+))\s+(?:\.(?:ptr|global|align\s+\d+)\s*)*(?P<name>[\w$]+)"
    r"(?:\[(?P<count>\d*)\])?\s*(?:=(?P<initial>[^;]*))?"
)


def parse(ptx: str) -> Module:
    text = _IGNORED.sub("", ptx)
    functions: dict[str, Function] = {}
    outside, position = "", 0
    while match := _FUNCTION.search(text, position):
        outside += text[position : match.start()]
        position = match.end()
        if match["end"] == ";":
            continue
        body_start, position = position, _closing_brace(text, position)
        functions[match["name"]] = Function(
            match["name"],
            variables_in(match["results"] or ""),
            variables_in(match["parameters"] or ""),
            _max_threads(match["limits"]),
            text[body_start:position],
            text.count("\n", 0, body_start) + 1,
        )
    return Module({each.name: each for each in variables_in(outside + text[position:])}, functions)


def variables_in(text: str) -> list[Variable]:
    variables = []
    for match in _VARIABLE.finditer(text):
        item_size = int(match["bits"]) // 8
        initial = re.findall(r"[^\s{},]+", match["initial"] or "")
        count = 1 if match["count"] is None else int(match["count"] or len(initial))
        alignment = int(match["alignment"] or item_size)
        variables.append(
            Variable(match["name"], match["space"], match["type"], count * item_size, alignment, initial)
        )
    return variables


def split_operands(text: str) -> list[str]:
    return re.findall(r"\{[^}]*\}|\([^)]*\)|[^,]+", text.replace(" ", ""))


def literal_bits(text: str) -> int:
    """The value of an integer, or the bits of a float, as PTX writes them."""
    return int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise UnsupportedPtx("a function has no end")


def _max_threads(limits: str) -> int:
    match = re.search(r"\.(?:max|req)ntid\s+(\d+)(?:,\s*(\d+))?(?:,\s*(\d+))?", limits)
    return int(match[1]) * int(match[2] or 1) * int(match[3] or 1) if match else 0
