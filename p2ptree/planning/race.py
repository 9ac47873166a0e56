"""Which of several plans is modelled to be the quickest at each size."""

from typing import NamedTuple

import numpy as np

from p2ptree.planning.cost import Timing
from p2ptree.planning.links import Floats
from p2ptree.planning.model import ONE_SHOT_MAX_NBYTES, Plan, Rung, part_count
from p2ptree.planning.packing import TOLERANCE

_SIZES = np.array([0, *(round(2 ** (quarter / 4)) for quarter in range(12, 4 * 40 + 1))])


class Entrant(NamedTuple):
    plan: Plan
    timing: Timing
    handicap: float = 1.0


def race(entrants: list[Entrant]) -> tuple[Rung, ...]:
    """The winner at each size, with each change of lead found to the byte."""

    def seconds(number: int, sizes: Floats) -> Floats:
        plan, timing, handicap = entrants[number]
        # The tiny extra settles ties for the earlier plan, so that rounding makes no rung.
        time_s = timing.seconds(sizes) * (handicap + number * TOLERANCE)
        too_large = plan.one_shot & (sizes > ONE_SHOT_MAX_NBYTES * part_count(plan))
        return np.where(too_large, np.inf, time_s)

    winners = np.argmin([seconds(number, _SIZES) for number in range(len(entrants))], axis=0)
    rungs = []
    for step in np.flatnonzero(np.diff(winners)).tolist():
        before, after = winners[step : step + 2].tolist()
        low, high = _SIZES[step : step + 2].tolist()
        while high - low > 1:
            sizes = np.linspace(low, high, min(high - low + 1, 257)).round()
            first_lost = int(np.argmax(seconds(after, sizes) < seconds(before, sizes))) or 1
            low, high = int(sizes[first_lost - 1]), int(sizes[first_lost])
        rungs.append(Rung(low, entrants[before].plan))
    return (*rungs, Rung(None, entrants[winners[-1]].plan))
