"""Floating-point instructions and conversions.

The 16-bit types are computed in double precision and then rounded. The approximate instructions
give the C library's result, which is within their stated error.
"""

from virtual_gpus.ptx.instruction import FLOAT_TRANSLATIONS, Instruction, c_type, is_float, translates, width
from virtual_gpus.ptx.integers import RELATIONS, set_truth

_ROUNDINGS = {"rn": "PTX_NEAREST", "rz": "PTX_TOWARD_ZERO", "rm": "PTX_DOWN", "rp": "PTX_UP"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_FRACTION_BITS = {"f16": 10, "bf16": 7}

# `f` is the suffix of the C library's single-precision functions.
_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rcp": "1 / {0}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "mad": "__builtin_fma{f}({0}, {1}, {2})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "min": "float_min({0}, {1}, {keep_nan})",
    "max": "float_max({0}, {1}, {keep_nan})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
}
# The operation and operands of ptx_rounded, for a rounding other than to nearest.
_DIRECTED = {
    "add": ("+", "{0}, {1}, 0"),
    "sub": ("+", "{0}, -{1}, 0"),
    "mul": ("*", "{0}, {1}, 0"),
    "div": ("/", "{0}, {1}, 0"),
    "rcp": ("/", "1, {0}, 0"),
    "fma": ("f", "{0}, {1}, {2}"),
    "mad": ("f", "{0}, {1}, {2}"),
    "sqrt": ("s", "{0}, 0, 0"),
}
_CLASSES = {"finite": "__builtin_isfinite", "infinite": "!!__builtin_isinf", "notanumber": "__builtin_isnan"}


def number(bits: str, kind: str, flush: bool) -> str:
    value = f"from_{kind}(flush_{kind}({bits}))" if flush else f"from_{kind}({bits})"
    return f"(double){value}" if kind in _FRACTION_BITS else value


def bits_of(value: str, kind: str, flush: bool, rounding: str = "rn") -> str:
    if kind in _FRACTION_BITS:
        bits = f"ptx_narrow({value}, {_FRACTION_BITS[kind]}, {_ROUNDINGS[rounding]})"
    else:
        bits = f"to_{kind}({value})"
    return f"flush_{kind}({bits})" if flush else bits


def _rounded(operation: str, kind: str, rounding: str, operands: str) -> str:
    return f"ptx_rounded('{operation}', {int(kind == 'f64')}, {_ROUNDINGS[rounding]}, {operands})"


@translates(" ".join(_FORMULAS), FLOAT_TRANSLATIONS)
def arithmetic(op: Instruction) -> str:
    kind, flush, saturates = op.type.removesuffix("x2"), bool(op.take("ftz")), op.take("sat")
    rounding, keep_nan = op.take(*_ROUNDINGS) or "rn", int(bool(op.take("NaN")))
    op.take("approx", "full")

    def result(operands: list[str]) -> str:
        numbers = [number(operand, kind, flush) for operand in operands]
        if rounding == "rn":
            value = _FORMULAS[op.name].format(*numbers, f="f" * (kind == "f32"), keep_nan=keep_nan)
        else:
            operation, pattern = _DIRECTED[op.name]
            value = _rounded(operation, kind, rounding, pattern.format(*numbers))
        return bits_of(f"saturate({value})" if saturates else value, kind, flush)

    if kind == op.type:
        return op.assign(result(op.sources()))
    low, high = (result([f"(u16)({each} >> {shift})" for each in op.sources()]) for shift in (0, 16))
    return op.assign(f"{low} | (u32){high} << 16")


@translates("setp set", FLOAT_TRANSLATIONS)
def compare(op: Instruction) -> str:
    flush = bool(op.take("ftz"))
    a, b = (number(op.source(position), op.type, flush) for position in (1, 2))
    unordered = f"__builtin_isunordered({a}, {b})"
    relation = op.take("num", "nan", *RELATIONS, *(f"{name}u" for name in RELATIONS)) or ""
    if relation in ("num", "nan"):
        return set_truth(op, unordered if relation == "nan" else f"!{unordered}")
    holds = f"{a} {RELATIONS[relation[:2]]} {b}"
    return set_truth(op, f"({unordered} || {holds})" if relation[2:] else f"(!{unordered} && {holds})")


@translates("testp", FLOAT_TRANSLATIONS)
def classify(op: Instruction) -> str:
    return op.assign(f"{_CLASSES[op.take(*_CLASSES) or '']}({number(op.source(1), op.type, False)})")


def _limits(kind: str) -> str:
    bits = width(kind) - (kind[0] == "s")
    return f"{f'-((s128)1 << {bits})' if kind[0] == 's' else 0}, ((s128)1 << {bits}) - 1"


@translates("cvt")
def convert(op: Instruction) -> str:
    target, source = op.types
    flush, saturates = bool(op.take("ftz")), op.take("sat")
    rounding, to_whole = op.take(*_ROUNDINGS) or "rn", op.take(*_TO_WHOLE)
    values = op.sources()
    if is_float(source):
        values = [number(value, source, flush and source == "f32") for value in values]
    if to_whole:
        values = [f"__builtin_{_TO_WHOLE[to_whole]}({value})" for value in values]
    value = values[0]
    if not is_float(target):
        if is_float(source):
            top_bit = source == "f64" or width(target) == 64
            value = (
                f"to_integer({value}, {_limits(target)}, {f'1ul << {width(target) - 1}' if top_bit else 0})"
            )
        elif saturates:
            value = f"clamp({value}, {_limits(target)})"
        return op.assign(f"({c_type(target)}){value}")
    if target.endswith("x2"):
        high, low = (bits_of(each, target[:-2], False, rounding) for each in values)
        return op.assign(f"{low} | (u32){high} << 16")
    if rounding != "rn" and target not in _FRACTION_BITS:
        value = _rounded("c", target, rounding, f"{value}, 0, 0")
    value = f"saturate({value})" if saturates else value
    return op.assign(bits_of(value, target, flush and target == "f32", rounding))
