"""Times p2ptree's rows of cpu.py beside those of another version, and exits 1 if one is over 10% slower.

    .venv/bin/python tools/benchmarks/regression.py OTHER/.venv/bin/python [--rounds 8]

OTHER is a checkout of that version, after `tools/test` has set it up. Use a quiet machine.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median

import cpu

MOST_RATIO = 1.1
FAMILIES = {
    "communicator": {cpu.COMMUNICATOR: "private", cpu.EMPTY: "empty"},
    "torch": {cpu.BACKEND: "p2ptree"},
    "reducer": {cpu.REDUCER: "reducer"},
}


def ratios(other_python: str, family: str, size: int, rounds: int) -> dict[str, list[float]]:
    """Each turn is compared with the other version's next to it, and the median ratio is taken."""
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for round_ in range(rounds):
        with ExitStack() as stack:  # anew, since where a team's memory lies can be worth a tenth
            teams = [
                stack.enter_context(cpu.team(family, size, {"GLOO_SOCKET_IFNAME": "lo"}, python))
                for python in (sys.executable, other_python)
            ]
            for name, contestant in FAMILIES[family].items():
                for nbytes, calls in cpu.CALLS.items():
                    timers = [partial(team, contestant, nbytes, calls) for team in teams]
                    for turn in range(2 * cpu.TURNS_A_ROUND.get(nbytes, 1)):
                        order = 1 if (round_ + turn) % 2 else -1
                        ours, theirs = [median(timer()) for timer in timers[::order]][::order]
                        found[name][nbytes].append(ours / theirs)
    return {name: list(map(median, by_size.values())) for name, by_size in found.items()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", help="the other version's")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--ranks", type=int, nargs="+", default=list(cpu.RANKS))
    options = parser.parse_args()
    cpu.isolate()
    entrants = [("reducer", 1), *((family, n) for n in options.ranks for family in ("torch", "communicator"))]
    rows = [
        (size, name, row)
        for family, size in entrants
        for name, row in ratios(options.python, family, size, options.rounds).items()
    ]
    print("This version's time over the other's:\n")
    cells = [[str(size), name, *(f"{ratio:.2f}" for ratio in row)] for size, name, row in rows]
    cpu.print_table(["processes", "what", *map(cpu.size_name, cpu.CALLS)], cells, 2)
    return int(any(max(row) > MOST_RATIO for *_, row in rows))


if __name__ == "__main__":
    sys.exit(main())
