"""Peer access over PCIe that is slower than going through host memory."""

from collections.abc import Iterator

from p2ptree.doctor.checks.common import gpus_of, nccl_setting, not_tested, without_pcie_peers
from p2ptree.doctor.facts import Facts
from p2ptree.doctor.findings import Finding, Remedy
from p2ptree.report import words

_CLEARLY = 1.5  # times quicker, which is beyond the noise of a short timing


def check(facts: Facts) -> Iterator[Finding]:
    pairs, timing = facts.pcie_peer_pairs, facts.timing
    summed = any(step.kind == "allreduce" for step in facts.passed)
    measured = [
        (pair, peer, host)
        for pair in pairs
        if (peer := pair.measured_peer_bytes_per_s) and (host := pair.measured_host_bytes_per_s)
    ]
    evidence = {
        pair: f"GPUs {pair.a} and {pair.b} copy at {words.rate(peer)} with it and {words.rate(host)} without."
        for pair, peer, host in measured
        if host > _CLEARLY * peer
    }
    if timing:
        times = f"{words.duration(timing.peer_s)} with it and {words.duration(timing.host_s)} without"
        summary = f"An allreduce of {words.size(timing.nbytes)} took {times}."
        evidence = dict.fromkeys(pairs, summary) if timing.peer_s > _CLEARLY * timing.host_s else {}
    if evidence:
        yield Finding(
            "warning",
            "Peer access over PCIe is slower than going through host memory.",
            gpus_of(evidence),
            list(dict.fromkeys(evidence.values())),
            Remedy(
                "Time your own job with and without these:",
                [nccl_setting(facts, evidence), "export P2PTREE_P2P_LEVEL=NVL"],
            ),
        )
    elif timing:
        yield Finding("ok", f"Peer access over PCIe is not clearly slower than host memory. {summary}")
    elif measured:
        yield Finding("ok", "Peer access over PCIe was not measured clearly slower than host memory.")
    elif not pairs or (summed and not facts.stops_in("timing")):
        yield without_pcie_peers(facts, "The best plan uses no peer access over PCIe.")
    else:
        yield not_tested(facts)
