"""Governs the shares of one GPU."""

import logging
import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pynvml

from dra_api.amounts import ALL_CORES, MIB
from dra_hook.governor.division import Demand, divide
from dra_hook.governor.pacer import UNKNOWN_COST
from dra_hook.governor.sampling import LONGEST_PERIOD, Reading, Sampler
from dra_hook.governor.swapping import Swapping, SwapSettings
from dra_hook.governor.tenant import Tenant
from dra_hook.ledger import Method, Process

log = logging.getLogger(__name__)

SURVEY_SECONDS = 0.45
HEARTBEAT_SECONDS = 0.45
STEADY_SECONDS = 3.0  # after this long with no change, a card is looked at less often
REST_SECONDS = 0.35
NEARLY = 0.85
FULL = 0.975  # just under what is divided, since samples are noisy


class Card:
    def __init__(self, uuid: str, swap_settings: SwapSettings) -> None:
        self.tenants: dict[Path, Tenant] = {}
        self._uuid, self._swap_settings = uuid, swap_settings
        self._swapping: Swapping | None = None
        self._device: Any = None
        self._sampler: Sampler | None = None
        self._logged_method: Method | None = None
        self._surveyed = self._pace_set = self._changed = self._resting_until = float("-inf")
        self._paced = False
        self._wanted: list[float] = []

    @property
    def in_use(self) -> bool:
        return any(tenant.processes for tenant in self.tenants.values())

    def add(self, share_dir: Path, tenant: Tenant) -> None:
        self.tenants[share_dir] = tenant
        self._resting_until = float("-inf")

    def govern(self, now: float) -> None:
        """Raises NVMLError. The heartbeat then stops, and the shares fall back to their claimed cores."""
        if now < self._resting_until:
            return
        if self._device is None:
            self._device = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        woke = False
        for tenant in self.tenants.values():
            before, tenant.counters = tenant.counters, tenant.ledger.counters()
            woke |= tenant.counters.launches != before.launches and not tenant.processes
            woke |= tenant.counters.slots_used != before.slots_used
            tenant.pacer.count(now, tenant.counters.launches, tenant.counters.throttled_ns)
        if woke or now - self._surveyed >= SURVEY_SECONDS:
            self._survey(now)
        if swappers := [tenant for tenant in self.tenants.values() if tenant.limits.swap]:
            self._read_processes()
            self._swapping = self._swapping or Swapping(self._device, self._swap_settings)
            self._swapping.govern(now, swappers)
        costs = [tenant.pacer.cost or 0 for tenant in self.tenants.values()]
        measured = self._paced and self._measure(now)
        wanted = [tenant.pacer.wanted(now) for tenant in self.tenants.values()]
        learned = [tenant.pacer.cost or 0 for tenant in self.tenants.values()]
        if woke or swappers or _differ(wanted, self._wanted) or _differ(learned, costs):
            self._changed = now
        elif now - self._changed > STEADY_SECONDS:
            self._resting_until = now + REST_SECONDS
        if measured or swappers or wanted != self._wanted or now - self._pace_set >= HEARTBEAT_SECONDS:
            self._wanted, self._pace_set = wanted, now
            self._set_pace(wanted)

    def _survey(self, now: float) -> None:
        """Finds the processes, and corrects the charge of each that stood still while NVML was asked."""
        self._surveyed = now
        first, measured = self._read_processes(), {}
        with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_InsufficientSize):
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(self._device) if first else ()
            measured = {
                one.pid: one.usedGpuMemory for one in running if one.usedGpuMemory and one.pid in first
            }
        due = {pid: size for pid in measured if (size := _correction(first[pid], measured[pid])) is not None}
        second = self._read_processes() if due else {}
        for pid, size in due.items():
            if first[pid] == second.get(pid):
                tenant, home = first[pid][0]
                tenant.ledger.set_correction(home, size)

    def _read_processes(self) -> dict[int, list[tuple[Tenant, Process]]]:
        by_pid = defaultdict(list)
        for _, tenant in sorted(self.tenants.items(), key=lambda item: item[0].name):
            tenant.processes = tenant.ledger.processes() if tenant.counters.slots_used else []
            for process in tenant.processes:
                by_pid[process.pid].append((tenant, process))
        return by_pid

    def _measure(self, now: float) -> bool:
        """Returns whether there was anything new."""
        self._sampler = self._sampler or Sampler(self._device, now)
        if not self._sampler.is_due(now):
            return False
        owners = defaultdict(list)
        for tenant in self.tenants.values():
            for process in tenant.processes:
                owners[process.pid].append(tenant)
        launching = any(tenant.pacer.launches_until(now - LONGEST_PERIOD) for tenant in self.tenants.values())
        readings = self._sampler.read(now, owners, launching)
        for reading in readings:
            busy = self._attribute(reading, owners)
            full = sum(busy.values()) > FULL * reading.window.length
            for tenant in self.tenants.values():
                guaranteed = tenant.limits.cores / ALL_CORES * reading.window.length
                tenant.pacer.measure(
                    reading.window, busy[tenant], full and busy[tenant] > NEARLY * guaranteed
                )
        if self._sampler.method != self._logged_method:
            self._logged_method = self._sampler.method
            level = logging.INFO if self._logged_method == Method.PROCESS else logging.WARNING
            log.log(level, "pacing %s by %s", self._uuid, self._logged_method)
        return bool(readings)

    def _attribute(self, reading: Reading, owners: dict[int, list[Tenant]]) -> dict[Tenant, float]:
        """Time that several shares could have used goes to them by what their launches should have cost."""
        present = [
            tenant for tenant in self.tenants.values() if tenant.processes and tenant.counters.launches
        ]
        parts = [(owners[pid], seconds) for pid, seconds in reading.by_pid.items()]
        parts += [(present, reading.unattributed)] if reading.unattributed else []
        busy: dict[Tenant, float] = defaultdict(float)
        for tenants, seconds in parts:
            if len(tenants) == 1:
                busy[tenants[0]] += seconds
                continue
            expected = [
                one.pacer.launches_until(reading.window.end) * (one.pacer.cost or UNKNOWN_COST) + 1e-9
                for one in tenants
            ]
            for tenant, weight in zip(tenants, expected, strict=True):
                busy[tenant] += seconds * weight / sum(expected)
        return busy

    def _set_pace(self, wanted: list[float]) -> None:
        tenants = list(self.tenants.values())
        allowances = divide([Demand(one.limits, amount) for one, amount in zip(tenants, wanted, strict=True)])
        self._paced = any(allowed is not None for allowed in allowances)
        if not self._paced:
            self._sampler = None
        method = self._sampler.method if self._sampler else Method.PROCESS
        for tenant, allowed in zip(tenants, allowances, strict=True):
            rate = tenant.pacer.rate(None if method == Method.NOTHING else allowed)
            tenant.ledger.set_pace(rate, tenant.pacer.cost, method)


def _differ(now: list[float], before: list[float]) -> bool:
    return len(now) != len(before) or not all(map(partial(math.isclose, rel_tol=0.25), now, before))


def _correction(slots: list[tuple[Tenant, Process]], measured: int) -> int | None:
    """None if it stands as it is. A process has a slot in each of its shares, and the first describes it."""
    home = slots[0][1]
    difference = measured - (sum(process.held for _, process in slots) - home.managed)
    return None if home.in_call or 0 <= home.correction - difference < MIB else difference
