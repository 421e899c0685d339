import statistics
from itertools import pairwise

import pytest

from dra_hook.ledger import Method
from tests.support.pacing import LONG_KERNELS_SETTLE, TOLERANCE, WORKLOADS, Bench

pytestmark = pytest.mark.paced


@pytest.fixture
def bench(machine):
    return Bench(machine)


def tenant(machine, **limits):
    return machine.share(2048, governed=True, **limits).start()


@pytest.mark.parametrize(("kind", "cores"), list(zip(WORKLOADS, (30, 30, 50, 10, 80, 30), strict=True)))
def test_a_ceiling_holds(machine, bench, kind, cores, figure):
    share = machine.share(2048, governed=True, cores=cores)
    (got,) = bench.steady((share.start(), kind))
    figure(
        f"{got.percent:.1f}%, longest stall {got.stall * 1000:.0f} ms, "
        f"by {Method(share.ledger.counters().method)}"
    )
    assert got.percent == pytest.approx(cores, abs=TOLERANCE)


def test_a_ceiling_covers_all_of_a_shares_processes(machine, bench, figure):
    share = machine.share(3072, governed=True, cores=30)
    got = bench.steady((share.start(), "tiny"), (share.start(), "tiny"), (share.start(), "tiny"))
    figure(" + ".join(f"{one.percent:.1f}%" for one in got))
    assert sum(one.percent for one in got) == pytest.approx(30, abs=TOLERANCE)
    assert min(one.percent for one in got) > 2


def test_30_and_70_get_30_and_70(machine, bench, figure):
    small, large = bench.steady((tenant(machine, cores=30), "long"), (tenant(machine, cores=70), "tiny"))
    figure(f"{small.percent:.1f}% and {large.percent:.1f}%")
    assert (small.percent, large.percent) == pytest.approx((30, 70), abs=TOLERANCE)


def test_best_effort_neighbours_take_only_what_a_guarantee_leaves(machine, bench, figure):
    guaranteed, *others = bench.steady(
        (tenant(machine, cores=70), "full_queue"),
        (tenant(machine), "full_queue"),
        (tenant(machine), "long"),
    )
    figure(f"{guaranteed.percent:.1f}%, beside " + " and ".join(f"{one.percent:.1f}%" for one in others))
    assert guaranteed.percent == pytest.approx(70, abs=TOLERANCE)
    assert [one.percent for one in others] == pytest.approx([15, 15], abs=TOLERANCE + 1)


def test_burst_uses_idle_time_and_gives_it_back_within_two_seconds(machine, bench, figure):
    bursting, owner = tenant(machine, cores=30, burst=True), tenant(machine, cores=70)
    (_, idle, _, after), (_, woken) = bench.run(
        (bursting, "full_queue", [0, 3, 6, 8, 12]), (owner, "full_queue", [6, 8, 12])
    )
    figure(f"{idle.percent:.1f}% alone, then {after.percent:.1f}% beside {woken.percent:.1f}%")
    assert idle.percent > 90
    assert woken.percent > 70 - TOLERANCE


def test_high_priority_gets_idle_time_first_and_never_a_guarantee(machine, bench, figure):
    high, normal, guaranteed = bench.steady(
        (tenant(machine, high_priority=True), "full_queue"),
        (tenant(machine), "tiny"),
        (tenant(machine, cores=40), "full_queue"),
    )
    figure(f"high {high.percent:.1f}%, normal {normal.percent:.1f}%, guaranteed {guaranteed.percent:.1f}%")
    assert (high.percent, normal.percent, guaranteed.percent) == pytest.approx((58, 1, 40), abs=TOLERANCE)


def test_a_share_with_no_cores_runs_unpaced(machine, bench, figure):
    share = machine.share(2048, governed=True)
    ((got,),) = bench.run((share.start(), "full_queue", [0, 1]))
    figure(f"{got.percent:.1f}% of unhooked")
    assert got.percent > 98
    assert share.ledger.counters().throttled_ns == 0


def test_pacing_never_breaks_or_charges_a_capture(machine, bench):
    share = machine.share(2048, governed=True, cores=10)
    share.start().run(f"""
work = Work({bench.speed})
graph, _ = capture(lambda on: [work.launcher(0.001, on)() for _ in range(500)])
""")
    assert share.ledger.counters().launches == 0


def test_per_process_samples_add_up_to_the_cards_own(machine, bench, figure):
    runs = [machine.unhooked(), machine.unhooked()]
    bench.alone("long")
    machine.outside.send("samples", machine.uuids[0], 3)
    bench.run(*((one, "long", [0, 3]) for one in runs))
    found, whole = machine.outside.answer()
    by_pid = {one.process.pid: found[str(one.process.pid)] for one in runs}
    means = [statistics.mean(percent for _, percent in one) for one in by_pid.values()]
    periods = [b - a for one in by_pid.values() for (a, _), (b, _) in pairwise(one)]
    parts = " + ".join(f"{mean:.0f}%" for mean in means)
    figure(f"every {statistics.median(periods) * 1000:.0f} ms; {parts} of {whole:.0f}%")
    assert sum(means) == pytest.approx(whole, abs=15)


def test_making_up_for_a_slow_start_stays_under_the_ceiling(machine, bench, figure):
    ((got,),) = bench.run((tenant(machine, cores=30), "long", [0, LONG_KERNELS_SETTLE]))
    figure(f"{got.percent:.1f}% in the first {LONG_KERNELS_SETTLE} s")
    assert 15 < got.percent < 30 + TOLERANCE
