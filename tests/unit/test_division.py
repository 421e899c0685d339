import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from dra_hook.governor.division import TRICKLE, Demand, divide
from dra_hook.share import Limits


def demand(wanted=1.0, **limits):
    return Demand(Limits("GPU-1", 1, **limits), wanted)


@pytest.mark.parametrize(
    ("demands", "expected"),
    [
        ([demand(), demand()], [None, None]),
        ([demand(cores=30, burst=True)], [None]),
        ([demand(cores=30)], [0.3]),
        ([demand(cores=70), demand()], [0.7, 0.28]),
        ([demand(0, cores=70), demand()], [0.7, 0.98]),
        ([demand(cores=10, burst=True), demand(cores=39, burst=True)], [0.2, 0.78]),
        ([demand(0.2, high_priority=True), demand()], [0.2, 0.78]),
        ([demand(high_priority=True), demand(cores=40, burst=True)], [0.58, 0.4]),
        ([demand(cores=100), demand()], [None, TRICKLE]),
    ],
)
def test_divisions(demands, expected):
    assert divide(demands) == pytest.approx(expected)


@given(
    st.lists(
        st.builds(
            demand,
            st.floats(0, 1),
            cores=st.sampled_from([0, 0, 5, 20, 50]),
            burst=st.booleans(),
            high_priority=st.booleans(),
        ),
        max_size=6,
    )
)
def test_guarantees_and_ceilings_hold_and_the_wanted_time_fits(demands):
    assume(sum(limits.cores for limits, _ in demands) <= 100)
    allowed = divide(demands)
    assume(None not in allowed)
    for (limits, _), amount in zip(demands, allowed, strict=True):
        assert amount >= limits.cores / 100
        assert limits.burst or not limits.cores or amount == limits.cores / 100
    used = sum(min(amount, wanted) for (_, wanted), amount in zip(demands, allowed, strict=True))
    assert used <= 1 + TRICKLE * len(demands) + 1e-9
