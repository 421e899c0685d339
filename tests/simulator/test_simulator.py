"""The simulator alone, with no hook: it must have what makes real cards hard."""

import json
import subprocess
import sys

import pytest

from dra_driver.sandbox.images import WORKLOAD_SCRIPT
from dra_hook.simulator import MODELS
from tests.support.machine import OUT_OF_MEMORY, CudaError
from tests.support.pacing import Bench


@pytest.mark.parametrize(
    ("model", "mib"), [("RTX2060", 6144), ("K40c", 11441), ("A40", 46068), ("H100", 81559), ("A100", 81920)]
)
def test_nvidias_own_bindings_see_each_model(simulate, model, mib):
    command = [sys.executable, WORKLOAD_SCRIPT, "report"]
    report = json.loads(subprocess.check_output(command, env=simulate(model).environment))
    assert (report["cuda_total_mib"], report["cuda_free_mib"]) == (mib, mib - MODELS[model].context_mib)
    assert report["nvml_total_mib"] == mib + MODELS[model].reserved_mib


def test_processes_share_the_cards_memory_and_a_dead_one_gives_it_back(machine):
    first, second = machine.unhooked(), machine.unhooked()
    assert (first.allocate(4000), second.allocate(4000)) == (0, OUT_OF_MEMORY)
    first.kill()
    assert second.allocate(4000) == 0


def test_memory_is_taken_in_pages_and_keeps_what_is_copied_to_it(machine):
    process = machine.unhooked()
    for mib in (0.001, 0.5, 0.5, 1.01):
        process.allocate(mib)
    assert machine.used_mib() == 96 + 2 + 2
    assert (
        process.run("""
address, back = pointer(cuda.cuMemAlloc_v2, 100), ctypes.create_string_buffer(4)
cuda.cuMemcpyHtoD_v2(address, b"kept", c_size_t(4))
cuda.cuMemcpyDtoH_v2(back, address, c_size_t(4))
result = back.raw.decode()
""")
        == "kept"
    )


@pytest.mark.paced
def test_busy_processes_take_turns(machine):
    got = Bench(machine).run(*((machine.unhooked(), "long", [0, 1]) for _ in range(2)))
    assert [stretch.percent for (stretch,) in got] == pytest.approx([50, 50], abs=8)


@pytest.mark.paced
def test_the_launch_after_1024_waits_for_room(machine):
    finished_by = machine.unhooked().run("""
work, began = Work(10**9), time.monotonic()
work.launcher(1)()
short, result = work.launcher(1e-6), []
for count in (1023, 1):
    [short() for _ in range(count)]
    result.append(time.monotonic() - began > 1)
""")
    assert finished_by == [False, True]


def test_a_call_that_may_synchronise_ruins_a_capture(machine):
    process = machine.unhooked()
    with pytest.raises(CudaError, match="901"):
        process.run("capture(lambda on: allocate(1))")


@pytest.mark.paced
def test_managed_memory_pages_in_at_the_buss_speed_and_thrashes_when_it_does_not_fit(simulate):
    machine = simulate(bus_gb_per_s=6)
    first, second = machine.unhooked(), machine.unhooked()
    assert [agent.allocate(5400, "managed") for agent in (first, second)] == [0, 0]

    def seconds(*agents):
        spans = [agent.answer() for agent in [one.send("compute", 10**9, 0.5) for one in agents]]
        return max(batches[-1][1] for batches in spans) - min(batches[0][0] for batches in spans)

    assert machine.used_mib() == 192
    assert seconds(first) >= 0.5 + 0.95 * 5400 * 2**20 / 6e9
    assert machine.used_mib() == pytest.approx(192 + 5400, abs=50)
    assert seconds(first, second) > 4
    assert machine.used_mib() == 6144
    assert machine.unhooked().allocate(5000) == 0  # pages give way
