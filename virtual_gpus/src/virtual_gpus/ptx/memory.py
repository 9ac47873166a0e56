"""Loads, stores, atomics and fences. All but those of parameters go through the stand-in."""

from virtual_gpus.ptx.floats import bits_of, number
from virtual_gpus.ptx.instruction import Instruction, c_type, is_float, translates, width

_ORDERS = {
    "relaxed": "PTX_STRONG",
    "volatile": "PTX_STRONG",
    "acquire": "PTX_STRONG | PTX_ACQUIRE",
    "release": "PTX_STRONG | PTX_RELEASE",
    "acq_rel": "PTX_STRONG | PTX_ACQUIRE | PTX_RELEASE",
}
_SCOPES = ("cta", "cluster", "gpu", "gl", "sys")
_CACHE_HINTS = ("weak", "nc", "ca", "cg", "cs", "lu", "wb", "wt")
_WIDEST_ACCESS_BYTES = 16

# The new value, from `old` and the operands `b` and `c`.
_UPDATES = {
    "add": "old + b",
    "and": "old & b",
    "or": "old | b",
    "xor": "old ^ b",
    "min": "MIN(old, b)",
    "max": "MAX(old, b)",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
    "exch": "b",
    "cas": "old == b ? c : old",
}


def _space(op: Instruction) -> str | None:
    space = op.take(
        "global", "const", "local", "shared", "shared::cta", "param", "param::entry", "param::func"
    )
    return space and space.partition("::")[0]


def _address(op: Instruction, position: int, space: str | None) -> str:
    address = op.expression(op.operands[position].strip("[]"))
    return f"PTX_SHARED_BASE + (u32){address}" if space == "shared" else address


def _how(op: Instruction, size: int, default_order: str | None = None) -> str:
    order, scope = op.take(*_ORDERS) or default_order, op.take(*_SCOPES)
    flags = [str(size), f"{op.line % 2**15} << PTX_SITE_SHIFT"]
    flags += [_ORDERS[order]] if order else []
    flags += ["PTX_SYSTEM"] if scope == "sys" or order == "volatile" else []
    flags += ["PTX_UNCACHED"] if op.take("cv") else []
    op.modifiers = [m for m in op.modifiers if m not in _CACHE_HINTS and not m.startswith(("L1::", "L2::"))]
    return " | ".join(flags)


def _words(op: Instruction, count: int) -> tuple[int, list[tuple[int, int]]]:
    """The size of a vector in bytes and, for each element, its 64-bit word and its shift in that."""
    op.take("v2", "v4", "v8")
    bits = width(op.type)
    return count * bits // 8, [divmod(index * bits, 64) for index in range(count)]


@translates("ld ldu")
def load(op: Instruction) -> str:
    space, kind = _space(op), c_type(op.type)
    address, (size, places) = _address(op, 1, space), _words(op, len(op.elements(0)))
    if space == "param":
        return op.assign(*(f"(({kind}*){address})[{index}]" for index in range(len(places))))
    how = _how(op, min(size, _WIDEST_ACCESS_BYTES))
    loads = "".join(
        f"PtxBits bits{piece} = ptx_load(thread, {address} + {offset}, {how}); "
        for piece, offset in enumerate(range(0, size, _WIDEST_ACCESS_BYTES))
    )
    halves = ("low", "high")
    return loads + op.assign(*(f"({kind})(bits{w // 2}.{halves[w % 2]} >> {shift})" for w, shift in places))


@translates("st")
def store(op: Instruction) -> str:
    space, kind = _space(op), f"u{width(op.type)}"
    values = [op.expression(element) for element in op.elements(1)]
    address, (size, places) = _address(op, 0, space), _words(op, len(values))
    if space == "param":
        return " ".join(f"(({kind}*){address})[{index}] = {value};" for index, value in enumerate(values))
    words = ["0"] * 4
    for value, (word, shift) in zip(values, places, strict=True):
        words[word] += f" | (u64)({kind}){value} << {shift}"
    how = _how(op, min(size, _WIDEST_ACCESS_BYTES))
    return " ".join(
        f"ptx_store(thread, {address} + {offset}, {how}, {words[offset // 8]}, {words[offset // 8 + 1]});"
        for offset in range(0, size, _WIDEST_ACCESS_BYTES)
    )


@translates("atom red")
def atomic(op: Instruction) -> str:
    first, kind, space = int(op.name == "atom"), c_type(op.type), _space(op)
    operation = op.take(*_UPDATES) or ""
    update = _UPDATES[operation]
    if is_float(op.type):
        op.take("noftz")
        flush = op.type == "f32" and space != "shared"
        total = {"add": " + "}[operation].join(number(each, op.type, flush) for each in ("old", "b"))
        update = bits_of(total, op.type, flush)
    # A nested function that uses nothing from outside is a plain function, to GCC.
    function = (
        f"u64 update(u64 x, u64 y, u64 z) {{ {kind} old = x, b = y, c = z; "
        f"return (u{width(op.type)})({update}); }} "
    )
    b, c = op.source(first + 1), op.source(-1)
    how = _how(op, width(op.type) // 8, "relaxed")
    call = f"({kind})ptx_atomic(thread, {_address(op, first, space)}, {how}, update, {b}, {c})"
    return function + (op.assign(call) if first else f"{call};")


@translates("fence membar")
def fence(op: Instruction) -> str:
    op.take("sc", "acq_rel")
    return f"ptx_fence(thread, {'PTX_SYSTEM' if op.take(*_SCOPES) == 'sys' else 0});"


@translates("cvta")
def convert_address(op: Instruction) -> str:
    sign = "-" if op.take("to") else "+"
    return op.assign(f"{op.source(1)} {sign} PTX_SHARED_BASE" if _space(op) == "shared" else op.source(1))


@translates("prefetch prefetchu")
def prefetch(op: Instruction) -> str:
    op.modifiers.clear()
    return ""
