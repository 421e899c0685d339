"""Runs the governor for all of a node's GPUs. One that fails doesn't hold up the others."""

import logging
import threading
import time
from pathlib import Path

import pynvml

from dra_hook.governor.card import Card
from dra_hook.governor.swapping import SwapSettings
from dra_hook.governor.tenant import Tenant
from dra_hook.share import read_limits

log = logging.getLogger(__name__)

BUSY_TICK = 0.1
IDLE_TICK = 0.25


class Governor:
    """NVML must be initialised before a share can be paced. Safe to call from any thread."""

    def __init__(self) -> None:
        self.swap = SwapSettings()
        self._cards: dict[str, Card] = {}
        self._failing: set[str] = set()
        self._lock = threading.Lock()

    def add(self, share_dir: Path) -> None:
        """Adding a share again opens its files again. Raises DamagedShare or OSError."""
        limits = read_limits(share_dir)
        self.remove(share_dir)
        if limits.whole:
            return
        with self._lock:
            tenant = Tenant(share_dir, limits, time.monotonic())
            self._cards.setdefault(limits.gpu_uuid, Card(limits.gpu_uuid, self.swap)).add(share_dir, tenant)

    def remove(self, share_dir: Path) -> None:
        with self._lock:
            for uuid, card in list(self._cards.items()):
                if tenant := card.tenants.pop(share_dir, None):
                    tenant.ledger.close()
                if not card.tenants:
                    del self._cards[uuid]

    def tick(self) -> bool:
        """Returns whether any share has a process."""
        in_use = False
        for uuid in list(self._cards):
            with self._lock:
                if card := self._cards.get(uuid):
                    self._govern(uuid, card)
                    in_use |= card.in_use
        return in_use

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(BUSY_TICK if self.tick() else IDLE_TICK):
            pass

    def _govern(self, uuid: str, card: Card) -> None:
        try:
            card.govern(time.monotonic())
            self._failing.discard(uuid)
        except Exception as error:
            if uuid not in self._failing:
                expected = isinstance(error, pynvml.NVMLError | OSError)
                message = "can't govern %s: %s. Its shares keep to their claimed cores meanwhile."
                log.warning(message, uuid, error, exc_info=not expected)
            self._failing.add(uuid)
