"""One instruction, with what its translation needs: its types, modifiers and operands as C."""

import re
from collections import ChainMap
from collections.abc import Callable

from virtual_gpus.ptx.syntax import UnsupportedPtx, literal_bits, split_operands

_TYPE = re.compile(r"[bsu](?:8|16|32|64)|f(?:16|32|64)|bf16|b?f16x2|pred")

# What each name in scope means in C. A register's name gives the register, a variable's its address.
Names = ChainMap[str, str]


def width(kind: str) -> int:
    return 32 if kind.endswith("x2") else 8 if kind == "pred" else int(kind.lstrip("bfsu"))


def is_float(kind: str) -> bool:
    return "f" in kind


def c_type(kind: str) -> str:
    """The C integer type that holds a value of a PTX type; for a float, its bits."""
    return kind if kind[0] == "s" else f"u{width(kind)}"


class Instruction:
    """A translation takes the modifiers that it models. Any that is left makes the instruction an error."""

    def __init__(self, text: str, names: Names, line: int) -> None:
        opcode, _, operands = re.sub(r"^([\w.:]+)", r"\1 ", text).partition(" ")
        self.name, *suffixes = opcode.split(".")
        self.types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
        self.modifiers = [suffix for suffix in suffixes if suffix not in self.types]
        self.operands = split_operands(operands)
        self.names = names
        self.line = line

    @property
    def type(self) -> str:
        return self.types[-1]

    def take(self, *modifiers: str) -> str | None:
        """Removes and returns the first of its modifiers that is one of these."""
        found = next((modifier for modifier in self.modifiers if modifier in modifiers), None)
        if found:
            self.modifiers.remove(found)
        return found

    def expression(self, operand: str) -> str:
        if operand in self.names:
            return self.names[operand]
        if operand[0] == "!":
            return f"!{self.expression(operand[1:])}"
        if operand[0] in "-0123456789":
            return f"{literal_bits(operand) % 2**64:#x}ul"
        if "+" in operand:
            return "({} + {})".format(*map(self.expression, operand.split("+", 1)))
        raise UnsupportedPtx(f"{operand} is not modelled")

    def source(self, position: int, kind: str | None = None) -> str:
        """An operand as an integer of the instruction's type, or of another."""
        return f"(({c_type(kind or self.type)}){self.expression(self.operands[position])})"

    def sources(self) -> list[str]:
        return [self.source(position) for position in range(1, len(self.operands))]

    def elements(self, position: int) -> list[str]:
        """The parts of a vector, of a list or of `a|b`; a plain operand has one."""
        return re.findall(r"[^{}(),|]+", self.operands[position])

    def assign(self, *values: str) -> str:
        """Sets the parts of the first operand, once all the values have been computed."""
        targets = self.elements(0)
        if len(targets) == 1:
            return f"{values[0]};" if targets == ["_"] else f"{self.expression(targets[0])} = {values[0]};"
        kept = [(i, self.expression(target)) for i, target in enumerate(targets) if target != "_"]
        computed = "".join(f"u64 part{i} = {values[i]}; " for i, _ in kept)
        return computed + " ".join(f"{target} = part{i};" for i, target in kept)


Translation = Callable[[Instruction], str]
TRANSLATIONS: dict[str, Translation] = {}
FLOAT_TRANSLATIONS: dict[str, Translation] = {}  # These come first for an instruction of a float type.


def translates(
    names: str, table: dict[str, Translation] = TRANSLATIONS
) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        table.update(dict.fromkeys(names.split(), translation))
        return translation

    return register
