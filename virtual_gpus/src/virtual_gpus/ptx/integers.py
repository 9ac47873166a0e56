"""Integer, bit and predicate instructions."""

from virtual_gpus.ptx.instruction import Instruction, c_type, translates, width

# Each is a C expression of the source operands, of `bits`, and of `sign` (signed or unsigned).
_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "MIN({0}, {1})",
    "max": "MAX({0}, {1})",
    "div": "{sign}_div({0}, {1})",
    "rem": "{sign}_rem({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "cnot": "!{0}",
    "selp": "{2} ? {0} : {1}",
    "popc": "__builtin_popcountl({0})",
    "clz": "{bits} - bit_length({0})",
    "brev": "reverse_bits({0}, {bits})",
    "bfe": "extract_field({0}, {1}, {2}, {bits}, {is_signed})",
    "bfi": "insert_field({0}, {1}, {2}, {3})",
    "prmt": "permute_bytes({0}, {1}, {2})",
    "lop3": "lookup_logic({0}, {1}, {2}, {3})",
}
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_RELATIONS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}


@translates(" ".join(_FORMULAS))
def by_formula(op: Instruction) -> str:
    signed = op.type[0] == "s"
    facts = {"bits": width(op.type), "sign": "signed" if signed else "unsigned", "is_signed": int(signed)}
    if op.name in ("add", "sub") and op.take("cc"):
        return with_carry(op, carry_in="0", carry_out=True)
    return op.assign(_FORMULAS[op.name].format(*op.sources(), **facts))


@translates("not")
def complement(op: Instruction) -> str:
    return op.assign(("!" if op.type == "pred" else "~") + op.source(1))


@translates("mov")
def move(op: Instruction) -> str:
    parts = op.elements(1)
    bits = width(op.type) // max(len(parts), len(op.elements(0)))
    if len(parts) > 1:
        return op.assign(
            " | ".join(f"(u64)(u{bits}){op.expression(p)} << {i * bits}" for i, p in enumerate(parts))
        )
    if op.type == "pred":
        return op.assign(f"{op.source(1)} != 0")
    return op.assign(*(f"(u{bits})({op.source(1)} >> {shift})" for shift in range(0, width(op.type), bits)))


def _product(op: Instruction) -> tuple[str, str]:
    """The half or the whole of a product that the instruction asks for, and its PTX type."""
    bits, part = width(op.type), op.take("lo", "hi", "wide")
    doubled = f"{op.type[0]}{2 * bits}"
    if part == "lo":
        return f"(u64){op.source(1)} * {op.source(2)}", op.type
    product = f"({doubled}){op.source(1)} * {op.source(2)}"
    return (product, doubled) if part == "wide" else (f"({product} >> {bits})", op.type)


@translates("mul mad")
def multiply(op: Instruction) -> str:
    if op.take("cc"):
        return with_carry(op, carry_in="0", carry_out=True)
    product, kind = _product(op)
    return op.assign(f"{product} + {op.source(3, kind)}" if op.name == "mad" else product)


@translates("addc subc madc")
def continue_carry(op: Instruction) -> str:
    return with_carry(op, carry_in="carry", carry_out=bool(op.take("cc")))


def with_carry(op: Instruction, carry_in: str, carry_out: bool) -> str:
    bits = width(op.type)
    first = _product(op)[0] if op.name.startswith("mad") else op.source(1)
    sign = "-" if op.name.startswith("sub") else "+"
    total = f"u128 total = (u128)(u{bits})({first}) {sign} {op.source(-1, f'u{bits}')} {sign} {carry_in}; "
    return total + op.assign("total") + (f" carry = total >> {bits} & 1;" if carry_out else "")


@translates("shl shr")
def shift(op: Instruction) -> str:
    value, count, bits = op.source(1), op.source(2, "u32"), width(op.type)
    if op.name == "shr" and op.type[0] == "s":
        return op.assign(f"{value} >> MIN({count}, {bits - 1})")
    return op.assign(f"{count} < {bits} ? {value} {'<<' if op.name == 'shl' else '>>'} {count} : 0")


@translates("shf")
def funnel_shift(op: Instruction) -> str:
    low, high, count = op.sources()
    count = f"MIN({count}, 32)" if op.take("clamp", "wrap") == "clamp" else f"({count} & 31)"
    both = f"((u64){high} << 32 | {low})"
    return op.assign(f"{both} << {count} >> 32" if op.take("l", "r") == "l" else f"{both} >> {count}")


@translates("bfind")
def find_highest_bit(op: Instruction) -> str:
    length = f"bit_length({op.source(1)} < 0 ? ({c_type(op.type)})~{op.source(1)} : {op.source(1)})"
    return op.assign(
        f"{length} ? {width(op.type)} - {length} : -1" if op.take("shiftamt") else f"{length} - 1"
    )


@translates("setp set")
def compare(op: Instruction) -> str:
    relations = RELATIONS | _UNSIGNED_RELATIONS
    return set_truth(op, f"({op.source(1)} {relations[op.take(*relations) or '']} {op.source(2)})")


def set_truth(op: Instruction, truth: str) -> str:
    """Finishes `setp` or `set`, given the outcome of the comparison."""
    outcomes = [truth, f"!{truth}"]
    if combine := op.take("and", "or", "xor"):
        outcomes = [f"({_FORMULAS[combine].format(each, op.source(3, 'pred'))})" for each in outcomes]
    if op.name == "setp":
        return op.assign(*outcomes)
    true = {"f32": "0x3f800000", "f16": "0x3c00", "bf16": "0x3f80"}.get(op.types[0], "-1")
    return op.assign(f"{outcomes[0]} ? {true} : 0")
