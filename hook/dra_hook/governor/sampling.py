"""Turns NVML's utilisation samples into windows of measured time.

Samples are whole percentages for a period that NVML doesn't name, and an idle period has none.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import pynvml

from dra_hook.governor.pacer import Window
from dra_hook.ledger import Method

LONGEST_PERIOD = 1.0
SAME_PERIOD = 0.02  # stamps this close belong together
LATENESS = 0.1  # of a sample, after its period has ended
SHORTEST_SILENCE = 0.3  # that is counted as an idle window
SURELY_BUSY = 10


class Reading(NamedTuple):
    window: Window
    by_pid: dict[int, float]  # seconds busy
    unattributed: float = 0.0  # where only the whole card was measured


class Sampler:
    def __init__(self, device: Any, now: float) -> None:
        self.method = Method.PROCESS
        self._device = device
        self._seen_us = time.time_ns() // 1000
        self._until = self._polled = now
        self._last_sample: float | None = None
        self._period = LONGEST_PERIOD
        self._card_busy = self._since_poll = 0.0
        self._has_matched = False

    def is_due(self, now: float) -> bool:
        """Asking again within a period finds nothing. Until the period is known, it may be short."""
        known = self.method == Method.PROCESS and self._period < LONGEST_PERIOD
        return not known or self._last_sample is None or now >= self._last_sample + self._period

    def read(self, now: float, pids: Collection[int], launching: bool) -> list[Reading]:
        """`launching` says that there were launches long enough ago for a sample to show them."""
        self._since_poll, self._polled = now - self._polled, now
        try:
            readings = list(self._by_process(now, pids))
        except pynvml.NVMLError_NotSupported:
            return self._by_device(now)
        if readings:
            self.method, self._has_matched = Method.PROCESS, True
            return readings
        if self.method != Method.PROCESS:
            return self._by_device(now)
        if now - self._until < self._period + SHORTEST_SILENCE + LATENESS:
            return []
        # NVML may know our processes by other PIDs, as it does when the governor is in a container.
        if launching and not self._has_matched and (self._card_percent() or 0) >= SURELY_BUSY:
            return self._by_device(now)
        return [Reading(self._advance(now - self._period - LATENESS), {})]

    def _by_process(self, now: float, pids: Collection[int]) -> Iterator[Reading]:
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._device, self._seen_us)
        except (pynvml.NVMLError_NotFound, pynvml.NVMLError_InsufficientSize):
            return
        wall_us = time.time_ns() // 1000
        self._seen_us = min(self._seen_us, wall_us)  # the wall clock may have been set back
        periods: dict[float, Counter[int]] = {}
        latest = float("-inf")
        for sample in sorted(samples, key=lambda sample: sample.timeStamp):
            if sample.smUtil > 100 or not self._seen_us <= sample.timeStamp <= wall_us + 10**6:
                continue  # impossible, which some drivers' samples are
            self._seen_us = sample.timeStamp
            end = now - (wall_us - sample.timeStamp) / 1e6
            latest = latest if end - latest < SAME_PERIOD else end
            if sample.pid in pids:
                periods.setdefault(latest, Counter())[sample.pid] += sample.smUtil
        for end, percents in periods.items():
            length = self._length_of_period(end)
            yield Reading(
                self._advance(end), {pid: min(100, used) / 100 * length for pid, used in percents.items()}
            )

    def _length_of_period(self, end: float) -> float:
        gap = end - self._last_sample if self._last_sample is not None else None
        self._last_sample = end
        if gap is None or gap < SAME_PERIOD:  # the period is not known, so err high
            return min(self._period, max(SAME_PERIOD, end - self._until))
        self._period = min(self._period, gap)
        return gap if gap < 1.5 * self._period else self._period

    def _by_device(self, now: float) -> list[Reading]:
        percent = self._card_percent()
        self.method = Method.NOTHING if percent is None else Method.DEVICE
        self._card_busy += (percent or 0) / 100 * self._since_poll
        end = now - LONGEST_PERIOD / 2  # the figure is about this old
        if end - self._until < LONGEST_PERIOD:
            return []
        busy, self._card_busy = self._card_busy, 0.0
        return [Reading(self._advance(end), {}, busy)]

    def _card_percent(self) -> int | None:
        try:
            return min(100, int(pynvml.nvmlDeviceGetUtilizationRates(self._device).gpu))
        except pynvml.NVMLError_NotSupported:
            return None

    def _advance(self, end: float) -> Window:
        length = max(SAME_PERIOD, end - self._until)
        self._until = max(self._until, end)
        return Window(end, length, self._period)
