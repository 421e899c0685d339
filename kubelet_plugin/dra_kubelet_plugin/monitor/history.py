"""Copies what happens in each share to its pods' events and its trace: a ledger goes with its claim."""

import queue
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from dra_api.amounts import MIB
from dra_api.grant import Share
from dra_api.objects.claims import Claim
from dra_api.objects.meta import Json, Meta
from dra_api.tracing import record_span
from dra_hook.ledger import Counters, Holder, Ledger, Refusal
from dra_kubelet_plugin.checkpoint import PreparedClaim
from dra_kubelet_plugin.claims.cdi import share_name
from dra_kubelet_plugin.monitor.findings import CardFinding
from dra_kubelet_plugin.monitor.refusals import describe_refusal
from dra_kubelet_plugin.monitor.tenants import Tenants
from dra_kubelet_plugin.settings import Settings


class Reading(NamedTuple):
    claim: PreparedClaim
    share: Share
    counters: Counters
    refusals: list[Refusal]
    holders: list[Holder]


@dataclass
class _Told:
    attached: bool = False
    refusals: int = 0
    refused_ns: int = 0
    latest_wait_ns: tuple[int, int] = (0, 0)


class History:
    def __init__(self, settings: Settings, tenants: Tenants, on_urgent: Callable[[], None]) -> None:
        self._settings, self._tenants, self._on_urgent = settings, tenants, on_urgent
        self.is_urgent = False  # a claim has ended with refusals, so somebody is about to ask why
        self._told: dict[str, _Told] = {}
        self._ended: queue.SimpleQueue[tuple[list[Reading], tuple[Meta, ...], float]] = queue.SimpleQueue()

    def prepared(self, stored: Claim, claim: PreparedClaim, seconds: float) -> None:
        self._tenants.remember(stored)
        shares = ", ".join(map(str, claim.shares))
        message = f"claim {claim} is ready on {self._settings.node}: {shares}."
        self._record(claim, stored.reserved_for, "GpuPrepared", message, {"seconds": round(seconds, 4)})

    @contextmanager
    def ending(self, claim: PreparedClaim | None) -> Iterator[None]:
        """Around the removal of its files. It needs neither NVML nor the API server."""
        readings = list(self._read(claim)) if claim else []
        yield
        if claim:
            self._ended.put((readings, self._tenants.last_known(claim), time.time()))
        if any(reading.refusals for reading in readings):
            self.is_urgent = True
            self._on_urgent()

    def follow(self, claims: Iterable[PreparedClaim], findings: Mapping[str, CardFinding]) -> None:
        """After each audit."""
        news = {
            one.tenancy.claim.uid
            for card in findings.values()
            for one in card.shares
            if (counters := one.tenancy.counters) and self._is_news(one.tenancy.name, counters)
        }
        for claim in claims:
            for reading in self._read(claim) if claim.uid in news else ():
                self._report(reading, self._tenants.pods(claim, fresh=True), findings)
        self.is_urgent = False
        while not self._ended.empty():
            readings, pods, when = self._ended.get()
            if readings and not pods:  # it ended just after the plugin had started
                pods = self._tenants.pods(readings[0].claim)
            for reading in readings:
                self._report(reading, pods, findings)
                self._told.pop(share_name(reading.claim.uid, reading.share), None)
            if readings:
                self._sum_up(readings, pods, when)

    def _is_news(self, name: str, counters: Counters) -> bool:
        told = self._told.get(name, _Told())
        return (counters.refusals, bool(counters.attached_ns), counters.latest_wait_ns) != (
            told.refusals,
            told.attached,
            told.latest_wait_ns,
        )

    def _read(self, claim: PreparedClaim) -> Iterator[Reading]:
        for share in claim.shares:
            folder = self._settings.shares_dir / share_name(claim.uid, share)
            with suppress(OSError), closing(Ledger(folder)) as ledger:
                yield Reading(claim, share, ledger.counters(), ledger.refusals(), ledger.holders())

    def _report(self, reading: Reading, pods: tuple[Meta, ...], findings: Mapping[str, CardFinding]) -> None:
        claim, share, counters, refusals, holders = reading
        name = share_name(claim.uid, share)
        told = self._told.setdefault(name, _Told())
        if counters.attached_ns and not told.attached:
            told.attached, when = True, _plausible(counters.attached_ns)
            record_span("attach", claim.meta, when, when, {"aliquot.devices": share.device})
            message = f"the hook holds the processes of claim {claim} to {share}."
            self._record(claim, pods, "GpuHookAttached", message, {}, when / 1e9, name)
        if counters.latest_wait_ns != told.latest_wait_ns:
            told.latest_wait_ns = counters.latest_wait_ns
            self._report_wait(reading, pods, name)
        for refusal in (one for one in refusals if one.time_ns > told.refused_ns):
            is_latest, when = refusal is refusals[-1], _plausible(refusal.time_ns)
            card = findings.get(share.device, CardFinding(()))
            message, facts = describe_refusal(refusal, name, claim, share, holders if is_latest else [], card)
            record_span(
                "refusal", claim.meta, when, when, {"aliquot.causes": [facts["cause"]]}, error=message
            )
            if is_latest:
                message += f" That makes {counters.refusals} refusals." if counters.refusals > 1 else ""
                self._record(claim, pods, "GpuOutOfMemory", message, {"refusal": facts}, when / 1e9, name)
                told.refusals, told.refused_ns = counters.refusals, refusal.time_ns

    def _report_wait(self, reading: Reading, pods: tuple[Meta, ...], name: str) -> None:
        claim, device = reading.claim, reading.share.device
        began, ended = map(_plausible, reading.counters.latest_wait_ns)
        if ended >= began:
            record_span("turn", claim.meta, began, ended, {"aliquot.devices": device})
        state = f"waited {(ended - began) / 1e9:.1f} s" if ended >= began else "is waiting"
        message = (
            f"claim {claim} {state} for its turn on {device}, "
            "whose active swapping shares don't fit together. "
            f"In all it has waited {reading.counters.turn_wait_ns / 1e9:.0f} s."
        )
        for when in sorted({began, max(began, ended)}):  # so that the event spans the waits
            self._record(claim, pods, "GpuTurnsAwaited", message, {}, when / 1e9, name)

    def _sum_up(self, readings: list[Reading], pods: tuple[Meta, ...], when: float) -> None:
        claim = readings[0].claim
        message = f"claim {claim} is unprepared. {' '.join(map(_summary, readings))}"
        self._record(claim, pods, "GpuUnprepared", message, {}, when)

    def _record(
        self,
        claim: PreparedClaim,
        pods: tuple[Meta, ...],
        reason: str,
        message: str,
        facts: Json,
        when: float | None = None,
        topic: str = "",
    ) -> None:
        facts = {"claims": {claim.name: claim.uid}, **facts}
        warning = reason == "GpuOutOfMemory"
        if warning:
            self._tenants.log(claim, reason, message)
        self._tenants.record(pods, reason, message, warning, topic or claim.uid, facts, when)


def _summary(reading: Reading) -> str:
    share, counters = reading.share, reading.counters
    if share.whole:
        return f"It had {share}, with no hook to count its use."
    if not counters.slots_used:
        return f"No process used its {share}."
    waited = f", and its launches waited {counters.throttled_ns / 1e9:.1f} s" if counters.throttled_ns else ""
    waited += (
        f", and it waited {counters.turn_wait_ns / 1e9:.1f} s for turns" if counters.turn_wait_ns else ""
    )
    return (
        f"On {share.device} its peak was {-(-counters.peak_bytes // MIB)}Mi of {share.memory_mib}Mi, "
        f"with {counters.refusals} of its allocations refused{waited}."
    )


def _plausible(time_ns: int) -> int:
    """A tenant can write any time in its ledger."""
    return min(time_ns, time.time_ns())
