"""Branches, calls, barriers and warp collectives."""

from virtual_gpus.ptx.instruction import Instruction, translates

_VOTES = {
    "ballot": "met.ballot",
    "all": "met.ballot == met.lanes",
    "any": "met.ballot != 0",
    "uni": "met.ballot == 0 || met.ballot == met.lanes",
}
_BARRIER_VOTES = {"popc": "votes.yes", "and": "votes.yes == votes.all", "or": "votes.yes != 0"}


@translates("bra")
def branch(op: Instruction) -> str:
    op.take("uni")
    return f"goto {op.expression(op.operands[0])};"


@translates("brx")
def branch_by_index(op: Instruction) -> str:
    op.take("idx")
    op.take("uni")
    targets = op.expression(op.operands[1]).split(",")
    cases = " ".join(f"case {index}: goto {op.expression(target)};" for index, target in enumerate(targets))
    return f"switch ({op.source(0, 'u32')}) {{ {cases} default: ptx_trap(thread, 0); }}"


@translates("ret")
def leave(op: Instruction) -> str:
    op.take("uni")
    return "return;"


@translates("exit")
def end_thread(op: Instruction) -> str:
    return "ptx_exit(thread);"


@translates("trap")
def trap(op: Instruction) -> str:
    return "ptx_trap(thread, 0);"


@translates("call")
def call(op: Instruction) -> str:
    op.take("uni")
    position = int(op.operands[0].startswith("("))
    if op.operands[position] == "__assertfail":
        return "ptx_trap(thread, 1);"
    lists = [index for index in range(len(op.operands)) if index != position]
    arguments = [op.expression(name) for index in lists for name in op.elements(index)]
    return f"{op.expression(op.operands[position])}({', '.join(['thread', *arguments])});"


@translates("bar barrier")
def barrier(op: Instruction) -> str:
    op.take("cta")
    op.take("aligned")
    kind = op.take("sync", "arrive", "red")
    if op.take("warp"):
        return f"ptx_warp_barrier(thread, {op.source(0, 'u32')});"
    operands = [op.source(position, "u32") for position in range(len(op.operands))]
    vote = operands.pop() if kind == "red" else "0"
    number, count, *_ = [*operands[kind == "red" :], "0"]
    wait = f"ptx_barrier(thread, {number}, {count}, {int(kind != 'arrive')}, {vote});"
    if kind != "red":
        return wait
    return f"PtxVotes votes = {wait} " + op.assign(_BARRIER_VOTES[op.take(*_BARRIER_VOTES) or ""])


@translates("vote")
def vote(op: Instruction) -> str:
    op.take("sync")
    met = f"PtxExchange met = ptx_exchange(thread, {op.source(2, 'u32')}, {op.source(1, 'pred')}, 0); "
    return met + op.assign(_VOTES[op.take(*_VOTES) or ""])


@translates("shfl")
def shuffle(op: Instruction) -> str:
    op.take("sync")
    mode = (op.take("up", "down", "bfly", "idx") or "")[0]
    value, lane, bounds, mask = op.sources()
    source = f"int lane = shuffle_source('{mode}', thread->laneid, {lane}, {bounds}); "
    exchange = f"ptx_exchange(thread, {mask}, {value}, lane < 0 ? thread->laneid : lane).value"
    return source + op.assign(exchange, "lane >= 0")


@translates("activemask")
def active_lanes(op: Instruction) -> str:
    """Lanes never run in step here, which CUDA allows from Volta on."""
    return op.assign("1u << thread->laneid")


@translates("nanosleep")
def sleep(op: Instruction) -> str:
    return "ptx_sleep(thread);"
