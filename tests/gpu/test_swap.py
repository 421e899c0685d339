"""The governor is told that the card is small, so a real one is never asked for more than it has free."""

import signal
from itertools import pairwise

import pytest

from dra_api.amounts import MIB
from tests.support.machine import OUT_OF_MEMORY, CudaError
from tests.support.waiting import eventually

pytestmark = pytest.mark.paced

SHARE_MIB, SMALL_CARD_MIB, TURN = 3072, 4096, 2
IN_ALL_MIB = 3 * SHARE_MIB


@pytest.fixture
def swapping(machine):
    if machine.outside.nvml_memory(machine.uuids[0])["free"] < IN_ALL_MIB + 2048:
        pytest.skip(f"the card has under {IN_ALL_MIB + 2048} MiB free")
    speed = machine.unhooked().units_a_second()

    def start(mib, turn=TURN, path="plain"):
        share = machine.share(SHARE_MIB, swap=True, turns={"card_mib": SMALL_CARD_MIB, "turn_seconds": turn})
        agent = share.start()
        assert agent.allocate(mib, path) == 0
        agent.share, agent.begin = share, lambda seconds: agent.send("compute", speed, seconds)
        return agent

    return start


def has_launched(agent):
    return eventually(lambda: agent.share.ledger.counters().launches)


def is_waiting(agent):
    return eventually(lambda: agent.share.ledger.counters().turn_wait_ns > 0.3e9)


def order_of_work(*spans):
    """Who ended each batch, without repeats."""
    ends = sorted((end, who) for who, batches in enumerate(spans) for _, end in batches)
    return [who for (_, before), (_, who) in pairwise([(0, None), *ends]) if who != before]


@pytest.mark.parametrize("path", ["plain", "pitched"])
def test_plain_memory_is_managed_and_the_limit_holds(swapping, path):
    agent = swapping(1024, path=path)
    (process,) = agent.share.ledger.processes()
    assert process.managed == 1024 * MIB
    assert (agent.cuda_memory()["total"], agent.allocate(2048, path)) == (SHARE_MIB, OUT_OF_MEMORY)
    agent.free_all()
    assert agent.allocate(2048, path) == 0


def test_managed_memory_keeps_its_contents_and_ipc_says_why_it_fails(swapping):
    agent = swapping(2)
    copied = agent.run(
        "address = pointer(cuda.cuMemAlloc_v2, MIB); back = ctypes.create_string_buffer(5)\n"
        "cuda.cuMemcpyHtoD_v2(address, b'hello', c_size_t(5)); cuda.cuMemcpyDtoH_v2(back, address, "
        "c_size_t(5))\n"
        "result = back.raw.decode()"
    )
    assert copied == "hello"
    with pytest.raises(CudaError):
        agent.run("cuda.cuIpcGetMemHandle(ctypes.create_string_buffer(64), address)")
    assert "CUDA IPC does not work on managed memory" in agent.said()


def test_what_cannot_be_swapped_never_passes_the_card(swapping):
    first, second = swapping(2048, path="virtual"), swapping(2048)
    second.free_all()
    has_launched(second.begin(0.05))  # by which time the governor has seen both
    second.answer()
    assert second.allocate(2048, "async") == OUT_OF_MEMORY
    assert "no room for more that can't be swapped" in second.said()
    assert second.allocate(2048) == 0
    second.free_all()
    first.kill()
    eventually(lambda: second.allocate(2048, "async") == 0, 5)


def test_shares_that_fit_run_together_and_those_that_dont_take_turns(swapping, figure):
    agents = [swapping(512), swapping(512)]

    def run_both(seconds):
        return order_of_work(*(agent.answer() for agent in [one.begin(seconds) for one in agents]))

    assert len(run_both(1)) > 20
    assert [agent.allocate(1700) for agent in agents] == [0, 0]
    turns = run_both(2.5 * TURN)
    figure(f"{len(turns)} turns of {TURN} s for {5 * TURN} s of work")
    assert 4 <= len(turns) <= 10
    for agent in agents:
        agent.free_all()
    assert len(run_both(1)) > 20


def test_an_idle_holder_gives_way_and_so_does_a_dead_one(swapping):
    first, second = swapping(2200, turn=3600), swapping(2200, turn=3600)
    first.begin(0.1).answer()
    has_launched(second.begin(3600))
    is_waiting(first.begin(0.1))
    second.kill()
    assert len(first.answer()) == 2


def test_a_dead_process_of_its_own_share_does_not_keep_it_waiting(swapping):
    neighbour, survivor = swapping(2000, turn=3600), swapping(2, turn=3600)
    sibling = survivor.share.start()
    assert sibling.allocate(1800) == 0
    has_launched(neighbour.begin(3600))
    survivor.run("launch = Work(1000).launcher(1)")  # now, since an allocation would clear the dead
    sibling.kill()
    has_launched(survivor.send("run", "launch(); result = 'ran'"))
    assert survivor.answer() == "ran"


def test_a_capture_goes_on_outside_its_turn_and_its_graph_waits(swapping):
    holder, other = swapping(2200, turn=3600), swapping(2200, turn=3600)
    has_launched(holder.begin(3600))
    other.run(
        "work_ = Work(1000); graph, _ = capture(lambda on: [work_.launcher(1, on)() for _ in range(10)])"
    )
    assert other.share.ledger.counters().turn_wait_ns == 0
    is_waiting(other.send("run", "cuda.cuGraphLaunch(graph, None); cuda.cuCtxSynchronize(); result = 'ran'"))
    holder.kill()
    assert other.answer() == "ran"


def test_with_the_governor_gone_tenants_run_on(machine, swapping):
    holder, other = swapping(2200, turn=3600), swapping(2200, turn=3600)
    has_launched(holder.begin(3600))
    is_waiting(other.begin(0.1))
    machine.outside.process.send_signal(signal.SIGKILL)
    assert len(other.answer()) == 2
