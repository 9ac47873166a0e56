"""Puts a kernel's C together: its functions, its variables, and the description that the stand-in reads."""

import json
import re
from collections import ChainMap
from collections.abc import Iterator

from virtual_gpus.ptx import control, floats, integers, memory  # noqa: F401  (they fill the tables)
from virtual_gpus.ptx.instruction import (
    FLOAT_TRANSLATIONS,
    TRANSLATIONS,
    Instruction,
    Names,
    c_type,
    is_float,
    width,
)
from virtual_gpus.ptx.syntax import (
    Function,
    Module,
    Statement,
    UnsupportedPtx,
    Variable,
    literal_bits,
    variables_in,
)

_SPECIAL_REGISTERS = {
    **{
        f"%{name}.{axis}": f"thread->{name}[{index}]"
        for name in ("tid", "ntid", "ctaid", "nctaid")
        for index, axis in enumerate("xyz")
    },
    **{f"%{name}": f"thread->{name}" for name in ("laneid", "warpid", "smid", "nsmid", "dynamic_smem_size")},
    **dict.fromkeys(("%globaltimer", "%globaltimer_lo", "%clock", "%clock64"), "ptx_clock(thread)"),
    "%lanemask_eq": "(1u << thread->laneid)",
    "%lanemask_lt": "low_bits(thread->laneid)",
    "%lanemask_le": "low_bits(thread->laneid + 1)",
    "%lanemask_ge": "(~low_bits(thread->laneid))",
    "%lanemask_gt": "(~low_bits(thread->laneid + 1))",
    "WARP_SZ": "32",
}
_POLLS = re.compile(r"ptx_load\(.*PTX_(?:STRONG|UNCACHED)|ptx_(?:atomic|sleep|clock)")
_COOPERATES = re.compile(r"PTX_SHARED_BASE|PTX_STRONG|ptx_(?:barrier|warp_barrier|fence)")
_DYNAMIC_SHARED_ALIGNMENT = 16


def translate(module: Module, name: str, path: str) -> str:
    """C for one kernel of a module or, with no name, for only the module's variables."""
    return _Kernel(module, name, path).code()


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


class _Kernel:
    def __init__(self, module: Module, name: str, path: str) -> None:
        self.path = json.dumps(path)
        self.functions = [module.functions[name]] if name else []
        self.variables: list[Variable] = []
        self.shared_bytes = self.local_bytes = self.unique = 0
        self.names: Names = ChainMap(dict(_SPECIAL_REGISTERS))
        mentioned = set() if name else set(module.variables)
        for function in self.functions:  # The list grows as callees are found.
            mentioned |= set(re.findall(r"[\w$]+", function.body))
            self.functions += [
                each
                for each in module.functions.values()
                if each.name in mentioned and each not in self.functions
            ]
        self.names.update({each.name: f"function{index}" for index, each in enumerate(self.functions)})
        for variable in module.variables.values():
            if variable.name in mentioned:
                self.declare(variable, self.names)

    def code(self) -> str:
        prototypes = "".join(f"{self.signature(function)};\n" for function in self.functions)
        bodies = "\n".join(line for function in self.functions for line in self.define(function))
        dynamic_shared = _aligned(self.shared_bytes, _DYNAMIC_SHARED_ALIGNMENT)
        header = f'#include "kernel_prelude.h"\n#define DYNAMIC_SHARED {dynamic_shared}\n'
        return f"{header}{prototypes}{bodies}\n{self.description(bodies)}"

    def description(self, bodies: str) -> str:
        entry = self.functions[0] if self.functions else None
        places, end = [], 0
        for parameter in entry.parameters if entry else ():
            places.append((_aligned(end, parameter.alignment), parameter.size))
            end = sum(places[-1])
        call = f"function0(thread{''.join(f', (u64)block + {offset}' for offset, _ in places)});"
        listed = ", ".join(f"{{{offset}, {size}}}" for offset, size in places)
        return f"""
static void run(PtxThread* thread, u8* block) {{ {call if entry else ""} }}
static const PtxParameter parameters[] = {{ {listed} }};
static const PtxVariable variables[] = {{ {", ".join(map(_describe_variable, self.variables))} }};
const PtxKernel ptx_kernel = {{
  .run = run, .parameters = parameters, .parameter_count = {len(places)},
  .variables = variables, .variable_count = {len(self.variables)},
  .shared_bytes = {"DYNAMIC_SHARED" if "DYNAMIC_SHARED" in bodies else self.shared_bytes},
  .local_bytes = {self.local_bytes}, .max_threads = {entry.max_threads if entry else 0},
  .polls = {int(bool(_POLLS.search(bodies)))}, .cooperates = {int(bool(_COOPERATES.search(bodies)))},
}};
"""

    def new_name(self, kind: str) -> str:
        self.unique += 1
        return f"{kind}{self.unique}"

    def declare(self, variable: Variable, names: Names) -> str:
        if variable.space in ("global", "const"):
            names[variable.name] = f"thread->variables[{len(self.variables)}]"
            self.variables.append(variable)
        elif variable.space == "shared" and variable.size:
            offset = _aligned(self.shared_bytes, variable.alignment)
            names[variable.name], self.shared_bytes = f"{offset}ul", offset + variable.size
        elif variable.space == "shared":
            names[variable.name] = "(u64)DYNAMIC_SHARED"
        else:
            array = self.new_name(variable.space)
            names[variable.name] = f"((u64){array})"
            self.local_bytes += variable.size if variable.space == "local" else 0
            return f"u8 {array}[{variable.size}] __attribute__((aligned({variable.alignment})));"
        return ""

    def declare_registers(self, text: str, names: Names) -> str:
        kind, listed = re.findall(r"\.reg ?\.(\w+)(.*)", text)[0]
        declared = []
        for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", listed):
            for register in [f"{name}{index}" for index in range(int(count))] if count else [name]:
                names[register] = self.new_name("r")
                declared.append(names[register])
        return f"{c_type(kind)} {', '.join(declared)};"

    def signature(self, function: Function) -> str:
        count = len(function.results + function.parameters)
        addresses = "".join(f", u64 argument{index}" for index in range(count))
        return f"static void {self.names[function.name]}(PtxThread* thread{addresses})"

    def define(self, function: Function) -> Iterator[str]:
        arguments = function.results + function.parameters
        names = self.names.new_child({each.name: f"argument{index}" for index, each in enumerate(arguments)})
        statements = list(function.statements())
        labels = self.labels_by_scope(statements)
        names.update(next(labels))
        yield f"{self.signature(function)} {{ u8 carry = 0;"
        for statement in statements:
            if statement.text == "{":
                names = names.new_child(next(labels))
            elif statement.text == "}":
                names = names.parents
            try:
                yield f"#line {statement.line} {self.path}\n{self.statement(statement, names)}"
            except (UnsupportedPtx, LookupError, ValueError) as error:
                detail = f" ({error})" if isinstance(error, UnsupportedPtx) else ""
                raise UnsupportedPtx(
                    f"line {statement.line}: cannot run `{statement.text}`{detail}"
                ) from None
        yield "}"

    def labels_by_scope(self, statements: list[Statement]) -> Iterator[dict[str, str]]:
        """Labels are used before they are defined, and inline assembly repeats them in scopes of its own."""
        scopes: list[dict[str, str]] = [{}]
        open_scopes = scopes[:]
        for index, (_, text) in enumerate(statements):
            if text == "{":
                scopes.append({})
                open_scopes.append(scopes[-1])
            elif text == "}":
                open_scopes.pop()
            elif text.endswith(":"):
                open_scopes[-1][text.strip(" :")] = self.new_name("label")
            elif text.startswith(".branchtargets"):
                table = statements[index - 1].text.strip(" :")
                open_scopes[-1][table] = text.removeprefix(".branchtargets").replace(" ", "")
        return iter(scopes)

    def statement(self, statement: Statement, names: Names) -> str:
        line, text = statement
        if text in ("{", "}"):
            return text
        if text.endswith(":"):
            label = names[text.strip(" :")]
            return f"{label}:;" if label.startswith("label") else ""
        if text.startswith((".pragma", ".branchtargets")):
            return ""
        if text.startswith(".reg"):
            return self.declare_registers(text, names)
        if text.startswith("."):
            return self.declare(variables_in(text)[0], names)
        guard, _, rest = text.partition(" ") if text.startswith("@") else ("", "", text)
        op = Instruction(rest, names, line)
        on_floats = op.name in FLOAT_TRANSLATIONS and is_float(op.type)
        code = (FLOAT_TRANSLATIONS if on_floats else TRANSLATIONS)[op.name](op)
        if op.modifiers:
            raise UnsupportedPtx(f".{op.modifiers[0]} is not modelled")
        return f"if ({op.expression(guard[1:])}) {{ {code} }}" if guard else f"{{ {code} }}"


def _describe_variable(variable: Variable) -> str:
    bits = width(variable.type)
    try:
        initial = b"".join(
            (literal_bits(item) % 2**bits).to_bytes(bits // 8, "little") for item in variable.initial
        )
    except ValueError:
        raise UnsupportedPtx(
            f"{variable.name} is initialised with an address, which is not modelled"
        ) from None
    listed = ",".join(map(str, initial))
    return f'{{"{variable.name}", {variable.size}, (const u8[]){{{listed}}}, {len(initial)}}}'
