"""Opens a CUDA engine: plan, prove the edges, and plan again round those that fail."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from cupy.cuda import runtime

from p2ptree.errors import InputError
from p2ptree.runtime.engines.cuda import trial
from p2ptree.runtime.engines.cuda.engine import CudaEngine
from p2ptree.runtime.engines.cuda.fabric import EdgeFault, Fabric, Participants
from p2ptree.runtime.gpu import kernel
from p2ptree.runtime.gpu.memory import peer_access
from p2ptree.runtime.schedules.ladders import Ladders, peer_pairs, rungs_of
from p2ptree.runtime.schedules.lanes import compile_rung
from p2ptree.runtime.schedules.layout import Layout, Tuning
from p2ptree.runtime.schedules.schedule import RankPair
from p2ptree.runtime.tables import MAX_THREADS

Replan = Callable[[Collection[RankPair]], Ladders]


@dataclass
class Sizing:
    """Launch and ring sizes. docs/performance.md has the arithmetic; tools/gpu-acceptance sweeps them."""

    least_blocks: int = 4
    most_blocks: int = 32
    algbw_bytes_per_s_per_block: float = 6e9
    most_threads: int = MAX_THREADS
    passes_per_slot: int = 4  # a power of two; in a pass each thread has its loads in flight once
    ring_budget_bytes: int = 160 << 20  # a GPU


sizing = Sizing()


class Card(NamedTuple):
    """What all ranks need to know of each rank's GPU."""

    bus_id: str
    uuid: bytes
    multiprocessors: int
    threads: int


def card_of(gpu: int) -> Card:
    multiprocessors = runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, gpu)
    # CuPy reads the UUID as a C string, which can run past its 16 bytes.
    uuid = runtime.getDeviceProperties(gpu)["uuid"][:16]
    return Card(runtime.deviceGetPCIBusId(gpu), uuid, multiprocessors, kernel.block_threads(gpu))


def threads_for(cards: Sequence[Card]) -> int:
    """Devices that share a GPU wait for each other, so their blocks must fit on it together.

    A multiprocessor has the registers for one block of the largest size.
    """
    stacked = max(math.ceil(devices / card.multiprocessors) for card, devices in Counter(cards).items())
    fitting = max(MAX_THREADS >> (stacked - 1).bit_length(), 2 * kernel.WARP_THREADS)
    return min(sizing.most_threads, fitting, *(card.threads for card in cards))


def tuning_for(cards: Sequence[Card], ladders: Ladders, threads: int) -> Tuning:
    """The same on all ranks. Blocks take at most half of the multiprocessors, so all are resident at once."""
    sharing = max(Counter(cards).values())
    wanted = math.ceil(ladders["all_reduce"][-1].plan.algbw_bytes_per_s / sizing.algbw_bytes_per_s_per_block)
    if len(set(cards)) == 1 or not wanted:
        wanted = sizing.most_blocks
    room = min(card.multiprocessors for card in cards) // 2
    blocks = min(max(wanted, sizing.least_blocks), sizing.most_blocks, room)
    pass_bytes = (threads - kernel.WARP_THREADS) * kernel.BYTES_IN_FLIGHT_PER_THREAD
    slot_bytes = pass_bytes * sizing.passes_per_slot
    return Tuning(max(1, blocks // sharing), pass_bytes, slot_bytes, sizing.ring_budget_bytes // sharing)


def open_engine(
    participants: Participants, cards: Sequence[Card], replan: Replan, verify: bool, names: Sequence[str]
) -> CudaEngine:
    """`replan` gives every rank the same ladders, which avoid the pairs that it is given."""
    threads = threads_for(cards)
    faults: list[EdgeFault] = []
    proven: set[RankPair] = set()
    while True:
        ladders = replan({_pair(fault) for fault in faults})
        pairs = peer_pairs(rungs_of(ladders))
        untried = pairs - proven if verify else set()
        found = trial.faults_of_edges(participants, untried, threads) if untried else []
        if not found:
            proven |= untried
            fabric, found = _assemble(participants, cards, ladders, threads, verify)
            if fabric:
                break
        if any(_pair(fault) in map(_pair, faults) for fault in found):
            raise InputError(f"no plan avoids the faulty peer access: {_described(found, names)}")
        faults += found
        for fault in found:
            if fault.source in participants.gpus and fault.target in participants.gpus:
                peer_access.turn_off_idle((participants.gpus[fault.source], participants.gpus[fault.target]))

    if faults and 0 in participants.gpus:
        try:
            warnings.warn(
                f"p2ptree planned round peer access that does not work: {_described(faults, names)}. "
                "Sums stay right but may be slower; `p2ptree doctor` looks for the cause",
                RuntimeWarning,
                stacklevel=2,
            )
        except BaseException:
            fabric.close()
            raise
    return CudaEngine(fabric, ladders, faults)


def _assemble(
    participants: Participants, cards: Sequence[Card], ladders: Ladders, threads: int, verify: bool
) -> tuple[Fabric | None, list[EdgeFault]]:
    rungs = rungs_of(ladders)
    tuning, pairs = tuning_for(cards, ladders, threads), peer_pairs(rungs)
    layout = Layout(participants.size, [compile_rung(rung, tuning.workers) for rung in rungs], tuning, pairs)
    fabric = Fabric(participants, layout, threads)
    with ExitStack() as unless_good:
        unless_good.callback(fabric.close)
        if fabric.refused:
            return None, fabric.refused
        if verify and pairs and not trial.rehearses_exactly(fabric):
            # No one edge can be blamed, so none is trusted.
            return None, [EdgeFault(*pair, "corrupt", "a trial call went wrong") for pair in pairs]
        unless_good.pop_all()
    return fabric, []


def _pair(fault: EdgeFault) -> RankPair:
    return min(fault.source, fault.target), max(fault.source, fault.target)


def _described(faults: Sequence[EdgeFault], names: Sequence[str], at_most: int = 6) -> str:
    first_of_pair = sorted({_pair(fault): fault for fault in sorted(faults, reverse=True)}.values())
    listed = [f"from {names[f.source]} to {names[f.target]} ({f.detail})" for f in first_of_pair[:at_most]]
    more = f" and {len(first_of_pair) - at_most} more pairs" if len(first_of_pair) > at_most else ""
    return ", ".join(listed) + more
