"""The report as a picture and as a page. Each is one file with no script, and follows light or dark mode."""

import sys
from typing import NamedTuple

import jinja2

from p2ptree.planning import Plan
from p2ptree.report import drawing, explanation, wiring, words
from p2ptree.report.layout import Layout, lay_out
from p2ptree.report.poster import MARGIN, Poster
from p2ptree.report.sketch import NODE_HEIGHT, Sketch, sketches
from p2ptree.report.summary import Summary
from p2ptree.report.text import report_text
from p2ptree.topology.wording import printable

# A tree's overlay marks every GPU, so this bounds the page's size. 72 trees of 72 GPUs are within it.
_MOST_MARKS = 6000
_MOST_TREES_IN_A_PICTURE = 24


class View(NamedTuple):
    """The machine under one plan."""

    plan: Plan
    lines: list[drawing.LoadedLine]
    overlays: list[drawing.Overlay]
    sketches: list[Sketch]


def svg(summary: Summary) -> str:
    best, heading = summary.best, summary.heading
    layout = lay_out(summary.topology, best.wires)
    view = _view(summary, layout, best.plan, most_trees=1)
    poster = Poster(layout.width, summary.findings)
    poster.write("title", heading.title)
    poster.write("body", heading.hardware)
    poster.write("aside", f"{heading.numbering} {heading.basis}")
    poster.skip(6)
    for fault in summary.faults():
        poster.add_finding(fault)
    machine_at = ((poster.width - layout.width) / 2, poster.skip(layout.height))
    poster.add_key(_key(view, f"{view.sketches[0].title}, towards its root" if view.sketches else ""))
    poster.write("aside", _how_to_read(summary, layout))
    poster.skip(12)
    poster.write("heading", f"Best plan for a large array: {explanation.shape(best.plan)}")
    poster.write("body", explanation.bandwidth(summary.topology, best.plan))
    poster.write("body", explanation.limit(best.wires, best.plan))
    poster.write("body", explanation.sharded_bandwidth(summary.sharded))
    if view.sketches:
        _add_trees(poster, summary)
    if remarks := summary.remarks():
        poster.skip(12)
        poster.write("heading", "Findings")
        poster.skip(4)
        for remark in remarks:
            poster.add_finding(remark)
    poster.skip(MARGIN - 8)
    return _render(
        "picture.svg.j2", summary=summary, layout=layout, view=view, poster=poster, machine_at=machine_at
    )


def _add_trees(poster: Poster, summary: Summary) -> None:
    plan = summary.best.plan
    trees = sketches(plan, _MOST_TREES_IN_A_PICTURE)
    poster.skip(10)
    left_out = len(plan.trees) - poster.add_sketches(trees)
    if any(tree.nodes for tree in trees):
        poster.add_key(_routes_key([plan]))
    more = f" {words.counted(left_out, 'more tree is', 'more trees are')} not shown." if left_out else ""
    poster.write(
        "aside", f"Each tree sums its share of the array at its root, and sends the result back.{more}"
    )


def html(summary: Summary) -> str:
    topology, best = summary.topology, summary.best
    layout = lay_out(topology, best.wires)
    plans = list(dict.fromkeys((best.plan, summary.pairing)))
    views = [_view(summary, layout, plan, _MOST_MARKS // len(topology.gpus)) for plan in plans]
    fractions = [explanation.busy_fractions(best.wires, plan) for plan in plans]
    used = dict.fromkeys(wire.undirected() for each in fractions for wire in each)
    return _render(
        "page.html.j2",
        summary=summary,
        layout=layout,
        views=views,
        key=_key(views[0], "the chosen tree, towards its root" if topology.pairs else ""),
        routes_key=_routes_key(plans),
        how_to_read=_how_to_read(summary, layout),
        loads=[(wire, [each.get(wire, 0.0) for each in fractions]) for wire in used],
        text_lines=report_text(summary).split("\n"),
    )


def _view(summary: Summary, layout: Layout, plan: Plan, most_trees: int) -> View:
    wires = summary.best.wires
    return View(
        plan,
        drawing.loaded_lines(layout, wires, plan),
        drawing.overlays(layout, wires, plan.trees[:most_trees]),
        sketches(plan, most_trees) if summary.topology.pairs else [],
    )


def _key(view: View, tree: str) -> list[tuple[str, str]]:
    """Classes of line, with their meanings."""
    has_nvlink = any(each.line.kind == "nvlink" for each in view.lines)
    entries = [("wire pcie idle", "idle")]
    if tree:
        kind = "nvlink" if has_nvlink else "pcie"
        entries += [
            (f"wire {kind} busy", "partly busy"),
            (f"wire {kind} full", "full: the limit"),
            ("halo", tree),
        ]
    return entries


def _routes_key(plans: list[Plan]) -> list[tuple[str, str]]:
    used = {edge.via for plan in plans for tree in plan.trees for edge in tree.edges}
    return [(f"branch {via}", f"by {name}") for via, name in words.ROUTES.items() if via in used]


def _how_to_read(summary: Summary, layout: Layout) -> str:
    text = "Labels give each wire's speed"
    text += " and how busy the plan keeps it." if summary.topology.pairs else "."
    capacity = summary.best.wires.capacity
    bundles: dict[str, list[float]] = {}
    for line in layout.lines:
        if line.name.startswith("NV"):
            bundles.setdefault(line.name, []).append(capacity[line.wires[0]])
    if bundles:
        text += f" {words.joined([f'{name} is {words.rates(bundles[name])}' for name in sorted(bundles)])}."
    if layout.rows > 1:
        text += f" The machine is cut into {layout.rows} rows; a bar that goes on in the next is drawn again."
    return text


def _finalised(value: object) -> object:
    """XML has no place for control characters, even escaped. Markup is our own, and is left alone."""
    if isinstance(value, float):
        return f"{round(value, 1):g}"
    return printable(value, sys.maxsize) if type(value) is str else value


def _render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("p2ptree.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalised,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        explanation=explanation, wiring=wiring, words=words, percent=drawing.percent, NODE_HEIGHT=NODE_HEIGHT
    )
    return environment.get_template(template).render(values)
