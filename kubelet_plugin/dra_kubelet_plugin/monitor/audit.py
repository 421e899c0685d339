"""Looks at each card from outside every few seconds, and reports what gets around the limits."""

import logging
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import pynvml

from dra_api.amounts import MIB
from dra_hook.governor.sampling import Sampler
from dra_hook.ledger import Ledger, Method
from dra_hook.mounts import CONTAINER_FOLDER
from dra_kubelet_plugin.checkpoint import PreparedClaim
from dra_kubelet_plugin.claims.cdi import share_name
from dra_kubelet_plugin.hardware.discovery import Card, optional
from dra_kubelet_plugin.monitor.findings import CardFinding, GpuProcess, ShareFinding, Tenancy, judge
from dra_kubelet_plugin.monitor.tenants import Tenants
from dra_kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)


class Audit:
    def __init__(self, settings: Settings, tenants: Tenants) -> None:
        self.findings: dict[str, CardFinding] = {}  # by device name; replaced whole
        self._settings, self._tenants = settings, tenants
        self._samplers: dict[str, tuple[Sampler, float]] = {}

    def run(self, cards: Mapping[str, Card], claims: Iterable[PreparedClaim], ours: Collection[str]) -> None:
        """`ours` names the devices on which no other process is expected."""
        tenancies = defaultdict(list)
        for claim in claims:
            for share in claim.shares:
                tenancies[share.device].append(Tenancy(share_name(claim.uid, share), claim, share))
        before = self.findings
        self.findings = {
            name: self._examine(cards.get(name), tenancies[name]) for name in {*cards, *tenancies}
        }
        earlier = {one.tenancy.name: one for card in before.values() for one in card.shares}
        strangers = []
        for name, card in sorted(self.findings.items()):
            for finding in card.shares:
                self._report(finding, earlier.get(finding.tenancy.name))
            # Seen twice, as a process that is just starting or ending may be in one list and not the other.
            known = {one.pid for one in (name in before and before[name].foreign) or ()}
            lasting = [
                one for one in card.foreign or () if one.pid in known and (name in ours or card.shares)
            ]
            strangers += [f"{_described(one)} on {name}" for one in lasting]
        if strangers:
            message = (
                f"these use a GPU with no claim, and may take the shares' memory: {', '.join(strangers)}."
            )
            self._tenants.tell_node("GpuForeignProcess", f"{message} Stop them, or cordon that GPU.")

    def _examine(self, card: Card | None, tenancies: list[Tenancy]) -> CardFinding:
        processes, busy, used, utilisation = None, None, None, None
        with suppress(pynvml.NVMLError):  # the card's health is reported elsewhere
            if card:
                device = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
                running = optional(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(device))
                memory = optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2))
                rates = optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(device))
                used, utilisation = memory and memory.used, rates and rates.gpu / 100
                if running is not None:
                    names = {one.name for one in tenancies}
                    processes = [found for one in running if (found := _identify(one, names))]
                    busy = self._busy(card.uuid, device, {one.pid for one in processes})
        tenancies = [self._with_ledger(one) for one in tenancies]
        foreign = None if processes is None else tuple(one for one in processes if not one.shares)
        return CardFinding(
            tuple(judge(one, tenancies, processes, busy) for one in tenancies), foreign, used, utilisation
        )

    def _busy(self, uuid: str, device: Any, pids: set[int]) -> dict[int, float] | None:
        """Each process's part of the time since the last look."""
        now = time.monotonic()
        sampler, since = self._samplers.get(uuid) or (Sampler(device, now), now)
        self._samplers[uuid] = (sampler, now)
        seconds: Counter[int] = Counter()
        for reading in sampler.read(now, pids, launching=False):
            seconds.update(reading.by_pid)
        measured = sampler.method == Method.PROCESS and now > since
        return {pid: total / (now - since) for pid, total in seconds.items()} if measured else None

    def _with_ledger(self, tenancy: Tenancy) -> Tenancy:
        with suppress(OSError), closing(Ledger(self._settings.shares_dir / tenancy.name)) as ledger:
            processes = ledger.processes()
            return tenancy._replace(
                counters=None if tenancy.share.whole else ledger.counters(),
                hooked=frozenset(process.pid for process in processes),
                managed=sum(process.managed for process in processes),
            )
        return tenancy

    def _report(self, finding: ShareFinding, earlier: ShareFinding | None) -> None:
        claim, share = finding.tenancy.claim, finding.tenancy.share
        if earlier is None or finding.tenancy.hooked != earlier.tenancy.hooked:
            self._tenants.pods(claim, fresh=True)
        if earlier is None or earlier.state != finding.state:
            return
        if finding.state == "unhooked":
            loose = ", ".join(
                one.command for one in finding.processes if one.pid not in finding.tenancy.hooked
            )
            message = (
                f"{loose} uses {share.device} without the hook, so claim {claim} is not held to its limits."
            )
            advice = "Check that the image's loader reads /etc/ld.so.preload."
            self._tenants.tell_pods(claim, "GpuProcessUnhooked", f"{message} {advice}")
        elif finding.state == "over-limit" and finding.processes:
            message = f"claim {claim} uses {(finding.used or 0) // MIB}Mi, past its {share}."
            self._tenants.tell_pods(
                claim, "GpuLimitExceeded", f"{message} Its neighbours may run out of memory."
            )
            # Where pods share the claim, the one that holds the most goes first.
            largest = max(finding.processes, key=lambda one: one.used or 0)
            for pod in self._tenants.pods(claim, fresh=True) if self._settings.evict else ():
                if pod.uid == largest.pod_uid:
                    self._tenants.evict(pod, f"the pod is evicted: {message}")


def _identify(process: Any, names: set[str]) -> GpuProcess | None:
    """By the share files in its mount namespace. None if it has ended."""
    folder = Path("/proc", str(process.pid))
    try:
        command, mounts = (
            (folder / "comm").read_text(errors="replace").strip(),
            (folder / "mountinfo").read_bytes(),
        )
    except OSError:
        return None
    table = os.fsdecode(mounts)
    mounted = re.findall(rf" {re.escape(CONTAINER_FOLDER)}/shares/(\S+)/limits ", table)
    pod = re.search(r"/pods/([0-9a-f-]{36})/\S+ /(etc/hosts|dev/termination-log) ", table)
    shares = tuple(sorted(names.intersection(mounted)))
    return GpuProcess(process.pid, ascii(command)[1:-1], process.usedGpuMemory, shares, pod[1] if pod else "")


def _described(process: GpuProcess) -> str:
    where = f"in the pod with UID {process.pod_uid}" if process.pod_uid else "from outside Kubernetes"
    return f"{process.command} (PID {process.pid}, {where})"
