"""The report and the plan as plain text, fit to paste into a bug thread."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from p2ptree.planning import Edge, Plan, Tree
from p2ptree.planning.wires import Wires
from p2ptree.report import explanation, wiring, words
from p2ptree.report.findings import Finding, findings
from p2ptree.report.forecast import Forecast
from p2ptree.report.heading import Heading, heading
from p2ptree.report.summary import Summary
from p2ptree.report.terminal import INDENT, definitions, document, paragraph, table, titled
from p2ptree.topology import Topology

_MOST_TREES_LISTED = 16
_MOST_EDGES_LISTED = 16


def report_text(summary: Summary, width: int = 100) -> str:
    topology, best = summary.topology, summary.best
    pairing = _pairing_lines(topology, summary.pairing, width)
    pairing += _answer_lines(topology, best.wires, summary.pairing, width)
    answers = _answer_lines(topology, best.wires, best.plan, width, explain=False)
    if best.plan == summary.pairing and topology.pairs:
        answers = paragraph("It is the pairing above.", width)
    return document(
        heading_lines(summary.heading, width),
        titled("Machine (each speed is that of the PCIe link above it)", wiring.tree_lines(topology, width)),
        titled("Links", wiring.link_lines(topology, width)),
        titled("Pairs, round by round (a<-b: b is summed into a)", pairing if topology.pairs else []),
        titled(f"Best plan for a large array: {explanation.shape(best.plan)}", answers),
        *_closing_sections(best, summary.findings, width),
    )


def plan_text(forecast: Forecast, sources: Sequence[str], width: int = 100) -> str:
    topology, plan = forecast.topology, forecast.plan
    array = "a large array" if forecast.nbytes is None else words.size(forecast.nbytes)
    if plan.one_shot:
        steps = paragraph(
            "Every GPU sends its array to every other, and each adds them all in the order "
            f"{words.numbers(plan.devices)}: one trip in place of two.",
            width,
        )
    elif plan.algorithm == "pairing":
        steps = _pairing_lines(topology, plan, width)
    else:
        steps = _forest_lines(plan, width)
    if steps and not plan.one_shot:
        steps += paragraph("a<-b: b is summed into a. The result goes back the same way.", width)
    return document(
        heading_lines(heading(topology, sources), width),
        titled(f"Plan for {array} on {words.gpus(plan.devices)}: {explanation.shape(plan)}", steps),
        titled("Bandwidth", _answer_lines(topology, forecast.wires, plan, width)),
        *_closing_sections(forecast, findings(topology, sources), width),
    )


def heading_lines(heading: Heading, width: int) -> list[str]:
    return [
        *paragraph(f"{heading.title}: {heading.hardware}", width, ""),
        *paragraph(f"{heading.numbering} Speeds and times are modelled.", width, ""),
    ]


def finding_lines(found: Iterable[Finding], width: int) -> list[str]:
    lines = []
    for finding in found:
        lead = f"{INDENT}{finding.kind:<7}  "
        lines += paragraph(finding.text, width, lead)
        lines += [" " * len(lead) + INDENT + command for command in finding.commands]
    return lines


def _closing_sections(forecast: Forecast, found: Iterable[Finding], width: int) -> list[list[str]]:
    rows = [
        (words.size(each.nbytes), words.duration(each.time_s), words.rate(each.algbw_bytes_per_s))
        for each in forecast.predictions
    ]
    rows = [
        (*row, explanation.shape(each.plan)) for row, each in zip(rows, forecast.predictions, strict=True)
    ]
    return [
        titled("Predicted time of an allreduce", table(rows, ">>><") if rows else []),
        titled("Findings", finding_lines(found, width)),
        titled(
            "What a change would bring",
            [line for sentence in forecast.advice for line in paragraph(sentence, width, f"{INDENT}- ")],
        ),
    ]


def _answer_lines(
    topology: Topology, wires: Wires, plan: Plan, width: int, explain: bool = True
) -> list[str]:
    sentences = explanation.fallbacks(topology, plan) if explain else []
    sentences += [explanation.bandwidth(plan), explanation.limit(wires, plan)]
    return [line for sentence in sentences for line in paragraph(sentence, width)]


def _pairing_lines(topology: Topology, pairing: Plan, width: int) -> list[str]:
    def route(edge: Edge) -> str:
        return f"by {words.ROUTES[edge.via]} ({topology.pair(edge.parent, edge.child).link})"

    entries = []
    for step in explanation.rounds(pairing):
        parts = [
            f"{explanation.arrows(edges)} {how}"
            for how, edges in groupby(sorted(step.edges, key=route), route)
        ]
        if step.waiting:
            parts.append(f"{words.numbers(step.waiting)} wait{'s' * (len(step.waiting) == 1)}")
        entries.append((f"round {step.number}", "; ".join(parts)))
    return definitions(entries, width)


def _forest_lines(plan: Plan, width: int) -> list[str]:
    if len(plan.devices) == 1:
        return []
    shown = plan.trees if len(plan.trees) <= _MOST_TREES_LISTED else plan.trees[:3]
    digits = max(len(str(tree.root)) for tree in shown)
    entries = [(f"{tree.share:6.1%}  root {tree.root:<{digits}}", _edges_text(tree)) for tree in shown]
    lines = definitions(entries, width)
    if len(shown) < len(plan.trees):
        lines += paragraph(f"... and {len(plan.trees) - len(shown)} more trees, which --json lists.", width)
    return lines


def _edges_text(tree: Tree) -> str:
    if len(tree.edges) > 3 and len({(edge.parent, edge.via) for edge in tree.edges}) == 1:
        return f"{tree.root}<-all others by {words.ROUTES[tree.edges[0].via]}"
    if len(tree.edges) > _MOST_EDGES_LISTED:
        return f"edges: {explanation.routes(tree.edges)}"
    return "; ".join(
        f"{explanation.arrows(edges)} by {name}"
        for via, name in words.ROUTES.items()
        if (edges := [edge for edge in tree.edges if edge.via == via])
    )
