import pytest

from dra_driver.debugging.doctor import check_runtimes, check_version
from dra_driver.debugging.selftest import Measurement, conclude


@pytest.mark.parametrize(
    ("version", "status"), [("v1.33.9", "fail"), ("v1.34.1-gke.100", "ok"), ("v1.100.0", "ok")]
)
def test_the_version(version, status):
    assert check_version(version).status == status


@pytest.mark.parametrize(
    ("runtime", "status"),
    [
        ("containerd://1.6.33", "fail"),
        ("containerd://1.7.2", "warn"),
        ("containerd://2.1.4-k3s1", "ok"),
        ("cri-o://1.34.0", "ok"),
        ("docker://27.0", "warn"),
    ],
)
def test_the_runtime_with_a_fix_unless_it_is_fine(runtime, status):
    (check,) = check_runtimes(
        [{"metadata": {"name": "a"}, "status": {"nodeInfo": {"containerRuntimeVersion": runtime}}}]
    )
    assert (check.status, bool(check.fix)) == (status, status != "ok")


@pytest.mark.parametrize(
    ("seen", "allocated", "rate", "status"),
    [
        (2048, 1700, 31, "pass"),
        (46068, 1700, 31, "fail"),
        (2048, 4096, 31, "fail"),
        (2048, 1700, 99, "fail"),
        (2048, 1700, 10, "fail"),
    ],
)
def test_selftest_passes_only_what_held(seen, allocated, rate, status):
    found = Measurement("node", "gpu-0", "A40")
    free = {
        "exhaust": {"cuda_total_mib": seen, "allocated_mib": allocated},
        "work": {"kernels_per_second": 100},
    }
    conclude(found, free, {"work": {"kernels_per_second": rate}})
    assert (found.status, found.measured_cores) == (status, rate)
