"""One share, as its card's governor knows it."""

from pathlib import Path

from dra_hook.governor.pacer import Pacer
from dra_hook.ledger import Ledger, Process
from dra_hook.share import Limits


class Tenant:
    def __init__(self, share_dir: Path, limits: Limits, now: float) -> None:
        self.limits = limits
        self.ledger = Ledger(share_dir)
        self.counters = self.ledger.counters()
        # The cost is in the ledger if an earlier governor learned it.
        cost = self.counters.cost_ns / 1e9 or None
        self.pacer = Pacer(now, self.counters.launches, self.counters.throttled_ns, cost)
        self.processes: list[Process] = []
