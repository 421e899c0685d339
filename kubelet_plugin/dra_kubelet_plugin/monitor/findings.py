"""Compares what NVML says of a card's processes with what each share allows. It trusts no ledger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dra_api.amounts import MIB
from dra_api.grant import Share
from dra_hook.ledger import Counters
from dra_kubelet_plugin.checkpoint import PreparedClaim

TOLERANCE = 64 * MIB  # for each process: what the driver may take unasked
State = Literal["idle", "enforced", "whole", "unhooked", "over-limit", "unknown"]


class GpuProcess(NamedTuple):
    pid: int
    command: str
    used: int | None
    shares: tuple[str, ...]  # those mounted in its container, on this card
    pod_uid: str = ""


class Tenancy(NamedTuple):
    name: str
    claim: PreparedClaim
    share: Share
    counters: Counters | None = None
    hooked: frozenset[int] = frozenset()  # the PIDs in its ledger
    managed: int = 0  # by its ledger, since NVML gives managed memory to no process


@dataclass(frozen=True)
class ShareFinding:
    tenancy: Tenancy
    state: State
    processes: tuple[GpuProcess, ...] = ()
    used: int | None = None
    utilisation: float | None = None


@dataclass(frozen=True)
class CardFinding:
    shares: tuple[ShareFinding, ...]
    foreign: tuple[GpuProcess, ...] | None = None  # None where NVML lists no processes
    used: int | None = None
    utilisation: float | None = None


def judge(
    tenancy: Tenancy,
    tenancies: Sequence[Tenancy],
    processes: Sequence[GpuProcess] | None,
    busy: Mapping[int, float] | None,
) -> ShareFinding:
    if processes is None:
        return ShareFinding(tenancy, "whole" if tenancy.share.whole else "unknown")
    own = tuple(one for one in processes if tenancy.name in one.shares)
    # A container with several shares of the card is held to their sum, so those shares are judged together.
    group = {tenancy.name, *(name for one in own for name in one.shares)}
    together = [one for one in processes if group.intersection(one.shares)]
    shares = [one.share for one in tenancies if one.name in group]
    limit = sum(share.memory_mib for share in shares) * MIB
    total = sum(one.used or 0 for one in together)
    state: State = "enforced" if own else "idle"
    if any(share.whole for share in shares):
        state = "whole"
    elif total > limit + TOLERANCE * len(together):
        state = "over-limit"
    elif any(one.pid not in tenancy.hooked for one in own):
        state = "unhooked"
    part = tenancy.share.memory_mib * MIB / limit
    used = (
        None
        if any(one.used is None for one in together)
        else round(total * part) + (min(limit, tenancy.managed) if tenancy.share.swap else 0)
    )
    utilisation = None if busy is None else min(1.0, sum(busy.get(one.pid, 0) for one in together) * part)
    return ShareFinding(tenancy, state, own, used, utilisation)
