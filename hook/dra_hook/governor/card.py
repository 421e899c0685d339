"""Governs the shares of one GPU."""

import logging
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml

from dra_api.amounts import ALL_CORES
from dra_hook.governor.division import Demand, divide
from dra_hook.governor.pacer import Pacer
from dra_hook.governor.sampling import LONGEST_PERIOD, Reading, Sampler
from dra_hook.ledger import Ledger, Method, Process
from dra_hook.share import Limits

log = logging.getLogger(__name__)

SURVEY_SECONDS = 0.4
TYPICAL_COST = 1e-3
FULL = 0.975  # just under what is divided, since samples are noisy


class Tenant:
    def __init__(self, share_dir: Path, limits: Limits, now: float) -> None:
        self.limits = limits
        self.ledger = Ledger(share_dir)
        self.counters = self.ledger.counters()
        # The cost is in the ledger if an earlier governor learned it.
        cost = self.counters.cost_ns / 1e9 or None
        self.pacer = Pacer(now, self.counters.launches, self.counters.throttled_ns, cost)
        self.processes: list[Process] = []


class Card:
    def __init__(self, uuid: str) -> None:
        self.tenants: dict[Path, Tenant] = {}
        self._uuid = uuid
        self._device: Any = None
        self._sampler: Sampler | None = None
        self._logged_method: Method | None = None
        self._surveyed = float("-inf")
        self._paced = False

    @property
    def in_use(self) -> bool:
        return any(tenant.processes for tenant in self.tenants.values())

    def govern(self, now: float) -> None:
        """Raises NVMLError. The heartbeat then stops, and the shares fall back to their claimed cores."""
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
        if self._paced:
            self._measure(now)
        self._set_pace(now)

    def _survey(self, now: float) -> None:
        """Finds the processes, and corrects the charge of each that stood still while NVML was asked."""
        self._surveyed = now
        first = self._read_processes()
        if not first:
            return
        with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_InsufficientSize):
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(self._device)
            second = self._read_processes()
            for process in running:
                slots = first.get(process.pid)
                if process.usedGpuMemory and slots and slots == second.get(process.pid):
                    _correct(slots, process.usedGpuMemory)

    def _read_processes(self) -> dict[int, list[tuple[Tenant, Process]]]:
        by_pid = defaultdict(list)
        for _, tenant in sorted(self.tenants.items(), key=lambda item: item[0].name):
            tenant.processes = tenant.ledger.processes() if tenant.counters.slots_used else []
            for process in tenant.processes:
                by_pid[process.pid].append((tenant, process))
        return by_pid

    def _measure(self, now: float) -> None:
        owners = defaultdict(list)
        for tenant in self.tenants.values():
            for process in tenant.processes:
                owners[process.pid].append(tenant)
        self._sampler = self._sampler or Sampler(self._device, now)
        launching = any(tenant.pacer.launches_until(now - LONGEST_PERIOD) for tenant in self.tenants.values())
        for reading in self._sampler.read(now, owners, launching):
            busy = self._attribute(reading, owners)
            full = sum(busy.values()) > FULL * reading.window.length
            for tenant in self.tenants.values():
                past_guarantee = tenant.pacer.allowed > tenant.limits.cores / ALL_CORES
                tenant.pacer.measure(reading.window, busy[tenant], yields=full and past_guarantee)
        if self._sampler.method != self._logged_method:
            self._logged_method = self._sampler.method
            level = logging.INFO if self._logged_method == Method.PROCESS else logging.WARNING
            log.log(level, "pacing %s by %s", self._uuid, self._logged_method)

    def _attribute(self, reading: Reading, owners: dict[int, list[Tenant]]) -> dict[Tenant, float]:
        """Time that several shares could have used goes to them by what their launches should have cost."""
        present = [
            tenant for tenant in self.tenants.values() if tenant.processes and tenant.counters.launches
        ]
        parts = [(owners[pid], seconds) for pid, seconds in reading.by_pid.items()]
        busy: dict[Tenant, float] = defaultdict(float)
        for tenants, seconds in [*parts, (present, reading.unattributed)]:
            expected = [
                one.pacer.launches_until(reading.window.end) * (one.pacer.cost or TYPICAL_COST) + 1e-9
                for one in tenants
            ]
            for tenant, weight in zip(tenants, expected, strict=True):
                busy[tenant] += seconds * weight / sum(expected)
        return busy

    def _set_pace(self, now: float) -> None:
        tenants = list(self.tenants.values())
        allowances = divide([Demand(tenant.limits, tenant.pacer.wanted(now)) for tenant in tenants])
        self._paced = any(allowed is not None for allowed in allowances)
        if not self._paced:
            self._sampler = None
        method = self._sampler.method if self._sampler else Method.PROCESS
        for tenant, allowed in zip(tenants, allowances, strict=True):
            rate = tenant.pacer.rate(None if method == Method.NOTHING else allowed)
            tenant.ledger.set_pace(rate, tenant.pacer.cost, method)


def _correct(slots: list[tuple[Tenant, Process]], measured: int) -> None:
    """A process has a slot in each of its shares, and the first describes it."""
    tenant, home = slots[0]
    difference = measured - (sum(process.held for _, process in slots) - home.managed)
    if not home.in_call and not 0 <= home.correction - difference < 1 << 20:
        tenant.ledger.set_correction(home, difference)
