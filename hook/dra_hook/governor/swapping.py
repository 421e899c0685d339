"""Tells each swapping share of one card its turn, and its room for what can't be swapped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pynvml

from dra_api.amounts import MIB
from dra_hook.governor.sampling import LONGEST_PERIOD, Sampler
from dra_hook.governor.tenant import Tenant
from dra_hook.governor.turns import ASKING_SECONDS, DEFAULT_TURN, Player, Turns
from dra_hook.ledger import Method

PAGING_PART = 16  # of the card, that stays free for managed pages to come and go in
NOISE = 0.05


@dataclass
class SwapSettings:
    turn_seconds: float = DEFAULT_TURN
    card_mib: int | None = None  # in place of NVML's figure, to try turns with no real oversubscription


@dataclass
class _Activity:
    launches: int
    waited_ns: int
    launched: float = float("-inf")
    asked: float = float("-inf")
    is_working: bool = False


class Swapping:
    def __init__(self, device: Any, settings: SwapSettings) -> None:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2)
        self._device, self._settings, self._own_size = device, settings, memory.total - memory.reserved
        self._turns: Turns[Tenant] = Turns()
        self._activities: dict[Tenant, _Activity] = {}
        self._sampler: Sampler | None = None

    def govern(self, now: float, tenants: Sequence[Tenant]) -> None:
        """Their counters and processes must be fresh.

        A ledger's figures count only up to its share's limit.
        """
        size = self._settings.card_mib * MIB if self._settings.card_mib else self._own_size
        limit = sum(tenant.limits.memory_bytes for tenant in tenants)
        managed = {one: min(limit, sum(process.managed for process in one.processes)) for one in tenants}
        resident = {
            one: max(
                0,
                min(one.limits.memory_bytes, sum(process.charged for process in one.processes))
                - managed[one],
            )
            for one in tenants
        }
        in_all = sum(resident.values())
        self._follow(now, tenants)
        players = {
            tenant: Player(
                managed[tenant],
                max(seen.launched, seen.asked),
                now < seen.asked + ASKING_SECONDS,
                seen.is_working,
            )
            for tenant, seen in self._activities.items()
            if tenant.processes
        }
        # By their limits, or two could allocate and fill the card's queue between two looks.
        if limit > size:
            self._sample(now)
            allowed = self._turns.decide(now, players, size - in_all, self._settings.turn_seconds)
        for tenant in tenants:
            room = max(0, size - size // PAGING_PART - in_all + resident[tenant])
            tenant.ledger.set_swap(allowed.get(tenant, 0) if limit > size else None, room)

    def _follow(self, now: float, tenants: Sequence[Tenant]) -> None:
        known, self._activities = self._activities, {}
        for tenant in tenants:
            launches, waited_ns = tenant.counters.launches, tenant.counters.turn_wait_ns
            seen = self._activities[tenant] = known.get(tenant) or _Activity(launches, waited_ns)
            if launches != seen.launches:
                seen.launches, seen.launched, seen.is_working = launches, now, True
            if waited_ns != seen.waited_ns:
                seen.waited_ns, seen.asked = waited_ns, now

    def _sample(self, now: float) -> None:
        """A share's work is done once NVML has seen it idle for a while after its last launch."""
        self._sampler = self._sampler or Sampler(self._device, now)
        owners = {process.pid for tenant in self._activities for process in tenant.processes}
        launching = any(now - 3 * LONGEST_PERIOD < seen.launched for seen in self._activities.values())
        readings = self._sampler.read(now, owners, launching)
        for tenant, seen in self._activities.items():
            for window, by_pid, unattributed in readings:
                busy = (
                    sum(by_pid.get(process.pid, 0) for process in tenant.processes)
                    + unattributed * seen.is_working
                )
                noise = NOISE * window.length  # work that began as late as that doesn't show yet
                seen.is_working = busy > noise or seen.launched > window.end - 2 * noise
            if self._sampler.method == Method.NOTHING and now > seen.launched + LONGEST_PERIOD:
                seen.is_working = False
