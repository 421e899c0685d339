"""Three shares of 5Gi on one 6144 MiB card, under the real kubelet."""

import json

import pytest

from dra_driver.sandbox.state import NODE
from tests.support.cluster import running_cluster
from tests.support.commands import aliquot
from tests.support.objects import claim, pod
from tests.support.waiting import eventually

VALUES = ["swap.ratio=3", "swap.hostMemory=12Gi", "swap.turnSeconds=2", "controller.replicas=1"]


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(values=VALUES) as running:
        yield running


def test_three_fill_their_shares_and_take_turns_and_a_fourth_waits_with_the_reason(space):
    def run(*words):
        return aliquot(*words, "-n", space.name, f"--kubeconfig={space.cluster.sandbox.kubeconfig}").stdout

    steps = ["workload", "launch=100", "fill", "launch=3000", "hold"]
    for name in "abc":
        space.create(claim(name, memory="5Gi", swap=True), pod(name, command=steps))
        space.bound(name)
    space.create(claim("d", memory="5Gi", swap=True), pod("d"))
    assert "has 3072Mi free within swap.ratio, 2048Mi too little" in space.event("d", "GpuWaiting")
    assert "Set `memory: 3072Mi`" in run("why", "d")
    for name in "abc":
        space.output(name)
        eventually(lambda name=name: space.kubectl("logs", name).count("\n") == 3, 90, every=0.5)
        filled = json.loads(space.kubectl("logs", name).splitlines()[1])
        assert (filled["nvml_used_mib"], filled["nvml_total_mib"]) == (5120, 5120)
        assert filled["allocated_mib"] > 4900
    assert "for its turn on gpu-0" in space.event("c", "GpuTurnsAwaited")
    assert "turns" in [step["name"] for step in json.loads(run("trace", "c", "-o=json"))["steps"]]

    def measured():
        (gpu,) = json.loads(run("top", NODE, "-o=json"))["gpus"]
        return (
            all(5000 < (share["used_mib"] or 0) <= share["peak_mib"] <= 5120 for share in gpu["shares"])
            and gpu
        )

    gpu = eventually(measured, 30)
    assert (gpu["granted_mib"], gpu["swap_limit_mib"], {share["enforcement"] for share in gpu["shares"]}) == (
        15360,
        18432,
        {"enforced"},
    )
    assert max(share["turn_wait_seconds"] for share in gpu["shares"]) > 2
    page = space.cluster.scrape(space.cluster.daemons("plugin")[0])
    assert page.count("\naliquot_share_memory_swappable_bytes{") == 3
    assert "swaps, up to 18 GiB" in run("report", "-")
    space.kubectl("delete", "pod", "a")
    assert space.output("d")["cuda_total_mib"] == 5120
