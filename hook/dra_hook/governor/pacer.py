"""Learns what a share's launches cost, and keeps account of its time against what it was allowed.

The learned cost makes the hook's pacing about right. The account makes it exact: whatever the error in
the cost, a share that runs over is slowed until it has paid that back.
"""

import bisect
from collections import deque
from typing import NamedTuple

from dra_hook.formats import constants

SMALLEST_READING = 0.005  # a sample of 0% may be anything up to this
UNKNOWN_COST = constants.UNKNOWN_COST_NS / 1e9
STEEPEST_RISE = 4
HIGHEST_COST = 0.1  # longer kernels are paid for through the account
FEWEST_LAUNCHES = 4  # fewer may fall either side of a window's edge
MANY_LAUNCHES = 200
COST_MEMORY = 2.0
MOST_CATCH_UP = 0.08
OWED_SECONDS = 0.5
NOISE = 0.05  # of one sample
SATURATED = 0.94
EDGE_SECONDS = 0.05  # of work that may fall on the other side of a window's edge
FLOOD_SECONDS = 0.4  # anything shorter may be a few long kernels in a row
QUIET = 1.0
HISTORY = 5.0


class Window(NamedTuple):
    """A stretch of time that the samples have accounted for."""

    end: float
    length: float
    period: float  # of the samples


class Pacer:
    """Times are seconds on one clock."""

    def __init__(self, now: float, launches: int, throttled_ns: int, cost: float | None) -> None:
        self.cost = cost and min(cost, HIGHEST_COST)
        self._history = deque([(now, launches)])
        self._throttled_ns = throttled_ns
        self._last_launch = self._last_throttled = self._woke = self._measured_until = now - QUIET
        self.allowed = 1.0
        self._debt = self._usage = self._learning_for = self._flooded_for = 0.0
        self._repay_time = 1.0
        self._yielding = False
        self._counted: float = launches
        self._pending_busy = self._pending_time = 0.0
        self._busy_sum = self._launch_sum = 0.0

    def count(self, now: float, launches: int, throttled_ns: int) -> None:
        if launches != self._history[-1][1]:
            if now - max(self._last_launch, self._last_throttled) >= QUIET:
                self._woke = now
            self._last_launch = now
        if throttled_ns != self._throttled_ns:
            self._last_throttled, self._throttled_ns = now, throttled_ns
        self._history.append((now, launches))
        while self._history[0][0] < now - HISTORY:
            self._history.popleft()

    def launches_until(self, end: float) -> float:
        """How many no window has covered yet."""
        return max(0.0, self._launches_at(end) - self._counted)

    def measure(self, window: Window, busy: float, yields: bool = False) -> None:
        """With `yields`, the card was full, and this share had its guarantee."""
        self._yielding = yields and busy > 2 * NOISE * window.length
        self._usage, self._measured_until = busy / window.length, window.end
        self._repay_time = max(1.0, 3 * window.period)
        # Enough for errors of measurement to cancel out, and more only for time that we held it back from.
        saved = EDGE_SECONDS + NOISE * window.period
        self._learning_for += window.length if self.cost else 0
        if self._learning_for > self._repay_time and self._last_throttled > window.end - window.length:
            saved += self.allowed * OWED_SECONDS
        self._debt = max(-saved, self._debt + busy - self.allowed * window.length)
        launches = self.launches_until(window.end)
        if (
            not launches
            and self._launch_sum > MANY_LAUNCHES
            and self._last_throttled < window.end - window.length
        ):
            busy = 0.0  # it is waiting for its queue, whose launches have been counted
        self._pending_busy += busy
        self._pending_time += window.length if busy else min(window.length, window.period) * bool(launches)
        if launches >= FEWEST_LAUNCHES or (launches >= 1 and self._pending_time >= COST_MEMORY):
            self._learn(max(self._pending_busy, SMALLEST_READING * window.period), launches, window)
        elif self._launches_at(window.end) >= self._counted:  # otherwise the count was scribbled on
            return
        self._counted = self._launches_at(window.end)
        self._pending_busy = self._pending_time = 0.0

    def wanted(self, now: float) -> float:
        launching = now - self._last_launch < QUIET
        not_yet_measured = launching and self._measured_until < self._woke + QUIET
        if not_yet_measured or now - self._last_throttled < QUIET / 2:
            return 1.0
        # With headroom, so that a share that its neighbours are holding back gets more each time.
        return min(1.0, 1.5 * self._usage + 0.05) if launching or self._usage else 0.0

    def rate(self, allowed: float | None) -> float | None:
        """What to tell the hook, so that the share gets `allowed`."""
        self.allowed = allowed or 1.0
        if allowed is None:
            self._debt = 0.0
            return None
        behind = self._debt / (allowed * self._repay_time)
        if behind > 0:
            return allowed / (1 + behind)
        # If it is getting less than its rate, the cost is too high, and the rate has to make up for that too.
        most = allowed + MOST_CATCH_UP + max(0.0, allowed - self._usage)
        return allowed if self._yielding else min(allowed * (1 - behind), most)

    def _learn(self, busy: float, launches: float, window: Window) -> None:
        expected = (self.cost or UNKNOWN_COST) * launches
        over = self._usage > self.allowed + 2 * NOISE
        self._flooded_for = self._flooded_for + window.length if over and self._usage > SATURATED else 0.0
        if self._flooded_for > FLOOD_SECONDS:
            busy *= 2  # the queue is growing, by how much we can't see
            self._learning_for = 0.0
        if self._yielding:  # its launches may be waiting in the queue, which would make them look cheap
            busy = max(busy, expected)
        margin = 1.5 if abs(busy - expected) > 2 * NOISE * self._pending_time + EDGE_SECONDS else 6
        kept = COST_MEMORY / (COST_MEMORY + self._pending_time)
        if busy < expected / margin or (self.cost is None and busy < expected):
            # Noise that made launches look nearly free would flood the queue.
            kept, busy = 0.0, min(expected, busy + NOISE / 2 * min(window.period, window.length))
        elif busy > expected * margin and (over or self.cost is None):
            # It may only have been waiting for its queue, so the cost rises in steps.
            kept, busy = 0.0, min(busy, expected * STEEPEST_RISE) if self.cost else busy
        self._busy_sum = self._busy_sum * kept + busy
        self._launch_sum = self._launch_sum * kept + launches
        self.cost = min(HIGHEST_COST, self._busy_sum / self._launch_sum)

    def _launches_at(self, time: float) -> float:
        after = bisect.bisect_left(self._history, time, key=lambda entry: entry[0])
        if after in (0, len(self._history)):
            return self._history[-1 if after else 0][1]
        (start, first), (end, last) = self._history[after - 1], self._history[after]
        return first + (last - first) * (time - start) / (end - start)
