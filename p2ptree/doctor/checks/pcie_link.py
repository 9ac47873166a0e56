"""A PCIe link that is slower or narrower than it should be. An idle link's state proves no fault."""

from collections import defaultdict
from collections.abc import Iterator

from p2ptree.doctor.checks.common import alike, not_tested
from p2ptree.doctor.facts import Facts, Link, LinkReading
from p2ptree.doctor.findings import Finding, Remedy, Status, or_else
from p2ptree.report import words
from p2ptree.topology import Gpu

_FAR_SLOWER = 0.6  # of a like GPU's measured speed; a link that lost a generation or half its lanes has 0.5
_MANY_REPLAYS = 100  # a judgement: a sound link has a few from when it trained
_QUERY = (
    "nvidia-smi --format=csv --query-gpu=pci.bus_id,pcie.link.gen.current,pcie.link.gen.max,"
    "pcie.link.width.current,pcie.link.width.max"
)
_RESEAT = Remedy(
    "Reseat the card and its riser, check the slot's speed and lanes in the BIOS, and undo any rule that "
    "fixes link speeds. Jobs run meanwhile, but slowly. Watch the link while one does:",
    (_QUERY,),
)
_MOVE = Remedy(
    "Unless the board is built this way, move the card to a full slot of the CPU's. This picks the GPUs that "
    "reduce fastest together:",
    ("p2ptree pick 2",),
)

Problem = tuple[Status, str, Remedy]
_DEGRADED: Problem = ("fault", "Under load, a PCIe link stays below what both of its ends can do", _RESEAT)
_NOISY: Problem = ("warning", "Packets are being sent again, which points to a poor PCIe signal", _RESEAT)
_NARROW: Problem = ("warning", "A slot or an uplink gives less PCIe bandwidth than the card can use", _MOVE)
_SLOW: Problem = ("warning", "Copies over PCIe were measured far slower than on like GPUs", _RESEAT)


def check(facts: Facts) -> list[Finding]:
    fine = Finding("ok", "Every GPU's link runs at the speed and width that its slot allows.")
    return or_else(_findings(facts), fine._replace(gpus=facts.topology.devices))


def capability(facts: Facts, gpu: Gpu) -> Link:
    """The most that card and slot allow. A virtual machine's ports are made up, so they do not count."""
    most, slot = Link(gpu.pcie_generation, gpu.pcie_width), facts.slot(gpu.index)
    return most.capped_by(slot.port) if slot and not facts.in_virtual_machine else most


def _findings(facts: Facts) -> Iterator[Finding]:
    found: defaultdict[Problem, list[tuple[int, str]]] = defaultdict(list)
    idle, unread = {}, []
    for gpu in facts.topology.gpus:
        reading, most = facts.links.get(gpu.bus_id or ""), capability(facts, gpu)
        if reading and facts.in_virtual_machine:
            reading = reading._replace(uplinks=())
        for problem, evidence in (*_by_design(facts, gpu, most, reading), *_under_load(gpu, most, reading)):
            found[problem].append((gpu.index, evidence))
        if (card := facts.card(gpu)) and (card.pcie_replays or 0) >= _MANY_REPLAYS:
            found[_NOISY].append((gpu.index, f"GPU {gpu.index} has counted {card.pcie_replays} replays."))
        if not (reading and all(reading.now) and all(most)):
            unread.append(gpu.index)
        elif not reading.loaded and (slow := _shortfalls(gpu, most, reading)):
            idle[gpu.index] = f"{slow[0]} That is normal when idle."
    for (status, cause, remedy), entries in found.items():
        gpus = sorted({index for index, _ in entries})
        evidence_once = list(dict.fromkeys(line for _, line in entries))
        yield Finding(status, f"{cause}: {words.gpus(gpus)}.", gpus, evidence_once, remedy)
    if idle:
        yield not_tested(facts, list(idle), list(idle.values()))
    if unread:
        cause = "The state of the PCIe links is not reported."
        watch = Remedy("Look while a job runs:", [_QUERY])
        yield Finding("unknown", cause, unread, remedy=watch) if facts.live else not_tested(facts, unread)


def _shortfalls(gpu: Gpu, most: Link, reading: LinkReading) -> list[str]:
    links = [(f"GPU {gpu.index}", reading.now, most)]
    links += ((f"The uplink of switch {up.bus_id}", up.now, up.most) for up in reading.uplinks)
    return [f"{what} runs at {now}, and can do {can}." for what, now, can in links if now.falls_short_of(can)]


def _under_load(gpu: Gpu, most: Link, reading: LinkReading | None) -> Iterator[tuple[Problem, str]]:
    if reading and reading.loaded:
        yield from ((_DEGRADED, line) for line in _shortfalls(gpu, most, reading))
        if reading.new_replays:
            yield _NOISY, f"The replay counter of GPU {gpu.index} rose by {reading.new_replays} under load."


def _by_design(
    facts: Facts, gpu: Gpu, most: Link, reading: LinkReading | None
) -> Iterator[tuple[Problem, str]]:
    """An older generation in every slot is just an older board, and is no finding."""
    others = alike(facts, gpu)
    best = Link(
        max((other.pcie_generation or 0 for other in others), default=0),
        max(gpu.card_pcie_width or 0, *(other.pcie_width or 0 for other in others)),
    )
    if most.falls_short_of(best._replace(generation=None)) or Link(gpu.pcie_generation).falls_short_of(best):
        yield _NARROW, f"The slot of GPU {gpu.index} allows {most}, and the card can use {best}."
    for uplink in reading.uplinks if reading else ():
        if 0 < _lanes_at_gen1(uplink.most) < _lanes_at_gen1(most) / 2:
            yield _NARROW, f"GPU {gpu.index} has {most}, behind switch {uplink.bus_id} with {uplink.most}."
    fastest = max(other.measured_pcie_bytes_per_s or 0.0 for other in others)
    if gpu.measured_pcie_bytes_per_s and gpu.measured_pcie_bytes_per_s < _FAR_SLOWER * fastest:
        speeds = f"{words.rate(gpu.measured_pcie_bytes_per_s)}, and a like GPU {words.rate(fastest)}"
        yield _SLOW, f"GPU {gpu.index} reached {speeds}."


def _lanes_at_gen1(link: Link) -> int:
    """A link's bandwidth, in a unit that compares generations. Each is about twice the one before."""
    return link.width << link.generation - 1 if link.width and link.generation else 0
