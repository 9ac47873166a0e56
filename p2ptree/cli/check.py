"""`p2ptree check`."""

import shlex
from typing import Annotated

import typer

from p2ptree.cli import options
from p2ptree.cli.output import show, show_json, tell
from p2ptree.errors import InputError

_MADE_UP_DEVICES_BY_DEFAULT = 8


def check(
    sources: options.Sources = None,
    engine: options.Engine = "auto",
    count: options.Count = None,
    only: Annotated[
        str | None,
        typer.Option(
            "--case", metavar="DEVICES/P2P/ALGORITHM", help="Run just this case, such as 2,0,1/off/pairing."
        ),
    ] = None,
    timeout: options.PeerTimeout = 60,
    devices: options.Devices = None,
    gpu: options.GpuModel = None,
    p2p_level: options.P2pLevel = None,
    as_json: options.Json = False,
) -> None:
    """Run exact allreduces, reduce-scatters and all-gathers on every device count, odd ones above all.

    Covers each count from 1 to N, and awkward subsets and orders, with peer access as found and with it
    off. On one GPU the devices share that card, and with none they are on the CPU. Exits 1 on a failure.

    \b
    Examples:
      p2ptree check
      p2ptree check caffe-4gpu                  # that machine's plans, on the CPU
      p2ptree check dgx1-v100 --case 2,0,1/off/pairing
    """
    from p2ptree.planning import COLLECTIVES
    from p2ptree.trials.cases import cases_for, named_case
    from p2ptree.trials.check import outcomes
    from p2ptree.trials.site import Wish, choose_site

    saved = options.read_machine(sources, gpu, p2p_level) if sources else None
    wish = Wish(engine, count, options.parse_devices(devices), p2p_level)
    site = choose_site(saved, wish, _MADE_UP_DEVICES_BY_DEFAULT, share_one_gpu=True)
    cases = cases_for(site) if only is None else [named_case(site, *_parse_case(only))]
    flags = {"--engine": engine, "-g": count, "--devices": devices, "--gpu": gpu, "--p2p-level": p2p_level}
    again = ["p2ptree", "check", *(sources or ())]
    again += [
        word for flag, value in flags.items() if value not in (None, "auto") for word in (flag, str(value))
    ]

    if not as_json:
        show(f"Engine: {site.engine}. {site.remark}")
    results, finished = [], []
    for number, outcome in enumerate(outcomes(site, cases, timeout), 1):
        tell(f"[{number}/{len(cases)}] {outcome.case} {'FAILED' if outcome.failure else 'ok'}")
        command = shlex.join([*again, "--case", str(outcome.case)])
        results.append(outcome.to_dict() | {"command": command})
        finished.append(outcome)
        if outcome.failure and not as_json:
            show(f"FAILED {outcome.case}: {outcome.failure.rstrip('.')}.\n  To repeat it: {command}")

    failures = [outcome for outcome in finished if outcome.failure]
    if as_json:
        heading = {"engine": site.engine, "devices": site.devices, "remark": site.remark}
        show_json({**heading, "failed": len(failures), "cases": results})
    else:
        exact = [sum(len(outcome.sizes[name]) for outcome in finished) for name in COLLECTIVES]
        counts = "Exact allreduces: {}. Reduce-scatters: {}. All-gathers: {}.".format(*exact)
        show(f"Cases passed: {len(cases) - len(failures)} of {len(cases)}. {counts}")
        if any(outcome.broken for outcome in failures):
            show("Broken peer access is a fault of the machine; `p2ptree doctor` looks for the cause.")
    if failures:
        raise typer.Exit(1)


def _parse_case(text: str) -> tuple[list[int], str, str]:
    try:
        devices, p2p, algorithm = text.split("/")
        return options.parse_devices(devices) or [], p2p, algorithm
    except ValueError:
        raise InputError(f"--case {text!r:.60} is not a case: write it as in 2,0,1/off/pairing.") from None
