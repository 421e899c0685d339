"""The control law on a fake clock, against a model of the hook, the launch queue and a poor sensor."""

import random
from collections import deque
from itertools import cycle

import pytest

from dra_hook.governor.pacer import Pacer, Window

STEP = 0.005


def simulate(allowed, kernels, seconds, period=1 / 6, noise=2, seed=0):
    """Returns the GPU's busy time in each second."""
    chance, pacer = random.Random(seed), Pacer(0.0, 0, 0, None)
    queue, launches, owed, interval = deque(), 0, 0.0, 0.004 / allowed
    busy, sampled, window_end, per_second = 0.0, 0.0, chance.uniform(0.02, period), []
    measured_until, throttled = 0.0, 0
    for step in range(1, round(seconds / STEP) + 1):
        now, left = step * STEP, STEP
        owed = max(-0.05 / interval, owed - STEP / interval)
        while owed <= 0 and len(queue) < 1024:
            queue.append(next(kernels))
            launches, owed = launches + 1, owed + 1
        throttled += owed > 0
        while queue and left > 0:
            ran = min(left, queue[0])
            busy, left, queue[0] = busy + ran, left - ran, queue[0] - ran
            if queue[0] <= 1e-12:
                queue.popleft()
        if now >= window_end:
            percent = (busy - sampled) / period * 100 + chance.uniform(-noise, noise) * (busy > sampled)
            pacer.count(now, launches, throttled)
            pacer.measure(
                Window(now, now - measured_until, period), min(100, max(0, round(percent))) / 100 * period
            )
            sampled, measured_until, window_end = busy, now, window_end + period
        if step % 20 == 0:
            pacer.count(now, launches, throttled)
            interval = (pacer.cost or 0.004) / pacer.rate(allowed)
        if step % 200 == 0:
            per_second.append(busy - sum(per_second))
    return per_second


@pytest.mark.parametrize("sensor", [{}, {"period": 1, "noise": 5}])
@pytest.mark.parametrize("lengths", [[0.0002], [0.001], [0.02], [0.0002] * 40 + [0.02]])
@pytest.mark.parametrize("allowed", [0.1, 0.3, 0.8])
def test_it_settles_within_three_points(allowed, lengths, sensor):
    for seed in range(5):
        settled = simulate(allowed, cycle(lengths), 30, seed=seed, **sensor)[10:]
        assert sum(settled) / 20 == pytest.approx(allowed, abs=0.03), seed


def test_kernels_longer_than_any_learned_cost_are_held_to_the_ceiling():
    assert sum(simulate(0.2, cycle([0.5]), 200)[100:]) / 100 == pytest.approx(0.2, abs=0.03)


def test_a_flood_is_paid_back_and_the_pace_recovers():
    kernels = iter([0.0002] * 7500 + [0.01] * 100_000)
    per_second = simulate(0.3, kernels, 90)
    assert max(per_second) > 0.9
    assert sum(per_second) / 90 == pytest.approx(0.3, abs=0.02)
    assert sum(per_second[-10:]) / 10 == pytest.approx(0.3, abs=0.03)
