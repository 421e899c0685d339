"""Divides one GPU's time: guarantees first, then what is idle by priority and weighted max-min fairness."""

from collections.abc import Sequence
from typing import NamedTuple

from dra_api.amounts import ALL_CORES
from dra_hook.share import Limits

# A little is left over so that queues drain: a long one can't be called back when a guarantee needs time.
DIVISIBLE = 0.98
TRICKLE = 0.01  # even on a fully booked GPU, a best-effort share never stands still
BEST_EFFORT_WEIGHT = 10


class Demand(NamedTuple):
    limits: Limits
    wanted: float  # of the GPU's time


def divide(demands: Sequence[Demand]) -> list[float | None]:
    """The most that each may use, or None for one that needs no pacing."""
    shares = [demand.limits for demand in demands]
    if all(_elastic(one) for one in shares) and _nothing_to_protect(shares):
        return [None] * len(shares)
    given = [min(limits.cores / ALL_CORES, wanted) for limits, wanted in demands]
    spare = max(0.0, DIVISIBLE - sum(given))
    for high in (True, False):
        takers = [index for index, one in enumerate(shares) if _elastic(one) and one.high_priority == high]
        weights = {index: shares[index].cores or BEST_EFFORT_WEIGHT for index in takers}
        # The least hungry go first, and what they leave goes to the rest.
        for index in sorted(
            takers, key=lambda index: (demands[index].wanted - given[index]) / weights[index]
        ):
            fair = spare * weights[index] / sum(weights.values())
            extra = min(fair, demands[index].wanted - given[index])
            given[index] += extra
            spare -= extra
            del weights[index]
    return [_allowed(limits, amount + spare) for limits, amount in zip(shares, given, strict=True)]


def _elastic(limits: Limits) -> bool:
    return limits.burst or not limits.cores


def _nothing_to_protect(shares: Sequence[Limits]) -> bool:
    equals = not any(one.cores for one in shares) and len({one.high_priority for one in shares}) == 1
    return len(shares) == 1 or equals


def _allowed(limits: Limits, offered: float) -> float | None:
    if limits.cores == ALL_CORES:
        return None
    return max(limits.cores / ALL_CORES, offered if _elastic(limits) else 0, TRICKLE)
