"""Finds the GPU-by-GPU tables of `nvidia-smi topo` in a text, however their cells are separated."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from p2ptree.errors import InputError
from p2ptree.topology.access import REFUSALS
from p2ptree.topology.labels import known_label
from p2ptree.topology.limits import MAX_GPUS, check_gpu_count
from p2ptree.topology.readers.wrapping import continue_row, with_whole_names

STATUSES = frozenset({"OK", "U", *REFUSALS})

_AFFINITY_HEADINGS = ("CPUAFFINITY", "NUMAAFFINITY", "GPUNUMAID")
_LONGEST_HEADER = 10_000
_MARKUP = re.compile(r"</?[A-Z][^<>]{0,200}>")
_SPACED_GPU = re.compile(r"\bGPU (?=[0-9]{1,4}(?![\w:,.-]))")
# Where a prefix touches a row's name: a diff's sign, or the colon of grep or mpirun.
_END_OF_PREFIX = re.compile(r"(?:^[+-]|:)(?=(?:GPU|NIC)[0-9]{1,4}\s)")
_COMMA_SEPARATED = re.compile(r'(?:GPU[0-9]{1,4}|X)"? {0,8}, {0,8}"? {0,8}[A-Z]')
_TOKEN = re.compile(r"[^\s;|\"'`*\u2500-\u257f\u2192]+")
_GPU = re.compile(r"GPU([0-9]{1,4})")
_NIC = re.compile(r"NIC[0-9]+|MLX[0-9]_\w+")
_WORD = re.compile(r"[A-Z][A-Z0-9#/]{0,7}")
_PIECE = re.compile(r"(?:GPU|NIC|NV|MLX[0-9]_)[0-9]+|PIX|PXB|PHB|NODE|SYS|SOC|OK|[CGT]?NS|X")
_COMMAND = re.compile(
    r"TOPO\s{1,8}[-\u2013\u2014]{1,2}(?:(P2P)\w{0,6}(?:[\s=]{1,8}([RWNAP]{1,5})\b)?|(MP|MATRIX_PCI)\b|M)"
)


@dataclass
class Grid:
    option: str  # of the command above it: a letter of -p2p, "MP" for -mp, or "" if none was seen
    columns: list[int] = field(default_factory=list)  # empty if the header line is missing
    rows: dict[int, list[str]] = field(default_factory=dict)  # a GPU's cells, then whatever follows them
    nic_rows: int = 0
    header: str = ""  # all from the header line to the first row, without spaces, so that wrapping is undone

    # These two are asked only once a row has ended the header.
    @cached_property
    def affinities(self) -> int:
        return sum(heading in self.header for heading in _AFFINITY_HEADINGS)

    @cached_property
    def has_nics(self) -> bool:
        return bool(_NIC.search(self.header))

    @property
    def lacks_rows(self) -> bool:
        return not self.rows.keys() >= set(self.columns)


def is_cell(token: str) -> bool:
    return token == "X" or token in STATUSES or known_label(token) is not None


def grids(lines: Sequence[str]) -> Iterator[Grid]:
    """The tables. A header without rows may be a sentence, so it counts only if there is no other."""
    finder = _Finder(max(map(len, lines), default=0))
    bare_header, found = None, False
    lines = with_whole_names("\n".join(lines).upper()).splitlines()
    for grid in chain(chain.from_iterable(map(finder.feed, lines)), finder.start([])):
        if grid.rows:
            found = True
            yield grid
        else:
            bare_header = grid
    if bare_header and not found:
        yield bare_header


def _tokens(line: str) -> list[str]:
    line = _SPACED_GPU.sub("GPU", _END_OF_PREFIX.sub(" ", _MARKUP.sub(" ", line)))
    if _COMMA_SEPARATED.search(line) and len(line) < csv.field_size_limit():
        line = " ".join(next(csv.reader([line], skipinitialspace=True)))
    tokens: list[str] = []
    for token in _TOKEN.findall(line):
        tokens += [token] if is_cell(token) else _unfused(token.strip("#>_,"))
    return tokens


def _unfused(token: str) -> list[str]:
    """The cells of a token such as GPU0GPU1 or NV1NV2SYS, whose tabs were lost."""
    pieces, position = [], 0
    while match := _PIECE.match(token, position):
        pieces.append(match[0])
        position = match.end()
    rest = token[position:]
    if not rest:
        return pieces
    return [*pieces, rest] if pieces and (rest.startswith("CPU") or rest[0].isdigit()) else [token]


def _starts_row(tokens: Sequence[str], position: int) -> bool:
    """Whether cells follow the name at this position. Labels that are unknown count if an X is among them."""
    for after in range(position + 1, len(tokens)):
        token = tokens[after]
        if token == "X" or (after == position + 1 and is_cell(token)):
            # "Node Affinity" is a heading, and "X = Self" is the legend.
            return {"AFFINITY", "="}.isdisjoint(tokens[after + 1 : after + 2])
        if _GPU.fullmatch(token) or _NIC.fullmatch(token) or not _WORD.fullmatch(token):
            break
    return False


def _longest_run(tokens: Sequence[str]) -> tuple[list[int], str]:
    """The longest run of GPU names with rising numbers, and the token after it."""
    best: list[int] = []
    run: list[int] = []
    after = ""
    for token in [*tokens, ""]:
        match = _GPU.fullmatch(token)
        if match and (not run or int(match[1]) > run[-1]):
            run.append(int(match[1]))
            continue
        if run and len(run) >= len(best):
            best, after = run, token
        run = [int(match[1])] if match else []
    return best, after


class _Finder:
    """Reads line by line. A line may hold a prefix, part of a wrapped row, or a whole flattened table."""

    def __init__(self, width: int) -> None:
        self.width = width  # of the longest line: a terminal cuts words there, and nowhere else
        self.grid = Grid("")
        self.options: list[str] = []  # for the tables to come: `-p2p rw` prints two
        self.open_row: list[str] | None = None
        self.in_header = False
        self.last_character = " "

    def start(self, columns: list[int]) -> Iterator[Grid]:
        grid = self.grid
        if grid.columns:
            found = bool(grid.rows) or "AFFINITY" in grid.header
        else:
            found = len(grid.rows) > 1 and all("X" in row for row in grid.rows.values())
        self.grid, self.open_row = Grid("", columns), None
        if found:
            yield grid

    def feed(self, line: str) -> Iterator[Grid]:
        if "TOPO" in line and (command := _COMMAND.search(line)):
            self.options = list(command[2] or "") if command[1] else ["MP"] if command[3] else []
        seam = self.last_character + line[0]
        self.last_character = line[-1] if len(line) == self.width else " "
        counting_nic_rows = self.grid.rows and not self.grid.columns
        if "GPU" not in line and self.open_row is None and not counting_nic_rows:
            self.in_header = False
            self._extend_header(line.lstrip("> ").split())
            return
        tokens = _tokens(line)
        if self.open_row and continue_row(self.open_row, tokens, seam, self.grid.affinities, is_cell):
            self._keep_open(self.open_row)
            return
        starts = [
            position
            for position, token in enumerate(tokens)
            if (_GPU.fullmatch(token) or _NIC.fullmatch(token)) and _starts_row(tokens, position)
        ]
        lead = tokens[: starts[0]] if starts else tokens
        yield from self._lead(lead, before_row=bool(starts))
        self._extend_header(lead)
        for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
            yield from self._row(tokens[start], tokens[start + 1 : end])

    def _lead(self, tokens: list[str], before_row: bool) -> Iterator[Grid]:
        """Takes what precedes a line's rows: a header, the rest of a wrapped line, or noise."""
        columns, after = _longest_run(tokens)
        was_in_header, self.in_header = self.in_header, False
        # A lone name heads a table of one GPU, unless it ends a log line between another table's rows.
        alone = not (after or before_row or (self.grid.rows and self.grid.lacks_rows))
        if columns and was_in_header and columns[0] == self.grid.columns[-1] + 1:
            self.grid.columns += columns
        elif len(columns) > 1 or (columns and (after == "CPU" or _NIC.fullmatch(after) or alone)):
            yield from self.start(columns)
        else:
            if self.open_row is not None and not before_row:
                self._continue_after_prefix(self.open_row, tokens)
            return
        check_gpu_count(len(self.grid.columns))
        self.in_header = not after

    def _extend_header(self, words: list[str]) -> None:
        if self.grid.columns and not self.grid.rows and len(self.grid.header) < _LONGEST_HEADER:
            self.grid.header += "".join(words)[:_LONGEST_HEADER]

    def _continue_after_prefix(self, row: list[str], tokens: list[str]) -> None:
        first = next((position for position, token in enumerate(tokens) if is_cell(token)), None)
        if first is None or len(row) >= len(self.grid.columns):
            self.open_row = None
        elif "=" not in tokens:
            row += tokens[first:]
            self._keep_open(row)

    def _keep_open(self, row: list[str]) -> None:
        """The next line may hold more of a row that lacks cells, NIC columns or affinities."""
        grid = self.grid
        affinities = grid.affinities
        lacks_end = any(map(is_cell, row[-affinities:])) if affinities else grid.has_nics
        unfinished = len(row) < len(grid.columns) or lacks_end or not self.last_character.isspace()
        self.open_row = row if grid.columns and unfinished else None

    def _row(self, name: str, cells: list[str]) -> Iterator[Grid]:
        self.open_row, self.in_header = None, False
        match = _GPU.fullmatch(name)
        if match is None:
            self.grid.nic_rows += 1
            return
        index = int(match[1])
        whole = bool(self.grid.columns) and not self.grid.lacks_rows
        lacks_column = whole and index not in self.grid.rows and sum(map(is_cell, cells[:3])) == 3
        if (whole or not self.grid.columns) and "X" not in cells and not lacks_column:
            return  # a sentence such as "GPU1 OK"
        if index in self.grid.rows:
            width = len(self.grid.columns) or len(cells)
            if self.grid.rows[index][:width] == cells[:width] and not whole:
                return
            yield from self.start([])
        if not self.grid.rows and self.options:
            self.grid.option = self.options.pop(0)
        if len(self.grid.rows) == MAX_GPUS:
            raise InputError(f"a matrix has more than {MAX_GPUS} GPUs. Describe one machine at a time.")
        self.grid.rows[index] = cells
        self._keep_open(cells)
