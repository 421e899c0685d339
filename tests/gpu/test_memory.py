import subprocess
import time

import pytest

from dra_api.amounts import MIB
from tests.support.agent import PATHS
from tests.support.machine import OUT_OF_MEMORY
from tests.support.waiting import eventually

LIMIT = 2048


@pytest.mark.parametrize("path", PATHS)
def test_one_limit_holds_through_fill_free_and_refill(machine, path, figure):
    before = machine.used_mib()
    tenant = machine.share(LIMIT).start()
    room = tenant.free_mib()
    for _ in range(2):
        taken, result = tenant.fill(64, path)
        assert result == OUT_OF_MEMORY
        assert room - 128 < taken <= room
        on_card = machine.used_mib() - before
        assert on_card <= LIMIT
        assert tenant.allocate(128) == OUT_OF_MEMORY
        tenant.free_all()
        assert tenant.free_mib() == room
    figure(f"{taken} MiB allocated, {on_card:.0f} of {LIMIT} MiB on the card")


def test_all_paths_and_processes_draw_on_one_budget(machine):
    share = machine.share(3072)
    first, second = share.start(), share.start()
    room = first.free_mib()
    for path in PATHS:
        assert first.allocate(64, path) == 0
    assert second.free_mib() == room - 64 * len(PATHS)


def test_every_report_shows_the_share_alone(machine):
    tenant, neighbour = machine.share(LIMIT).start(), machine.share(LIMIT).start()
    tenant.allocate(100)
    before = tenant.cuda_memory()
    neighbour.allocate(500)
    assert tenant.cuda_memory() == before
    assert before["total"] == before["device_total"] == LIMIT
    for version in (1, 2):
        expected = {"total": LIMIT, "free": before["free"], "used": LIMIT - before["free"]}
        assert tenant.nvml_memory(machine.uuids[0], version) == expected


def test_all_that_is_reported_free_can_be_allocated(machine):
    tenant = machine.share(LIMIT + 1).start()
    assert tenant.allocate(tenant.free_mib()) == 0


def test_a_refusal_is_recorded_and_only_the_first_few_are_printed(machine):
    share = machine.share(LIMIT, label="claim ml/train")
    tenant, began = share.start(), time.time_ns()
    assert {tenant.allocate(3000) for _ in range(30)} == {OUT_OF_MEMORY}
    refusal = share.ledger.refusals()[-1]
    assert (refusal.size, refusal.pid, refusal.by_card) == (3000 * MIB, tenant.process.pid, False)
    assert began < refusal.time_ns < time.time_ns()
    assert refusal.command.startswith("python")
    assert share.ledger.counters().refusals == 30
    lines = tenant.said().splitlines()
    assert len(lines) == 5
    assert all(part in lines[0] for part in ("3000Mi", "2048Mi", "claim ml/train", "`memory`"))


def test_a_killed_process_gives_its_memory_back_at_once(machine):
    share = machine.share(3072)
    survivor = share.start()
    room = survivor.free_mib()
    victim = share.start()
    victim.fill(64)
    assert survivor.allocate(room) == OUT_OF_MEMORY
    victim.kill()
    assert survivor.allocate(room) == 0


def test_a_handle_is_charged_until_its_last_release_and_unmap(machine):
    tenant = machine.share(LIMIT).start()
    room = tenant.free_mib()
    tenant.run(
        "size = 256 * MIB; first = handle(size); here = mapped(first, size); there = mapped(first, size)"
    )
    for step in (
        "cuda.cuMemRelease(first)",
        "again = out(cuda.cuMemRetainAllocationHandle, c_void_p(here.value), kind=U64)",
        "cuda.cuMemUnmap(here, c_size_t(size))",
        "cuda.cuMemUnmap(there, c_size_t(size))",
    ):
        tenant.run(step)
        assert tenant.free_mib() == room - 256, step
    tenant.run("cuda.cuMemRelease(again)")
    assert tenant.free_mib() == room


def test_memory_that_a_pool_keeps_is_charged_until_it_is_needed(machine):
    tenant = machine.share(LIMIT).start()
    room = tenant.free_mib()
    tenant.run("stream_ordered(512 * MIB, '', new_pool(keep=True))()")
    assert tenant.free_mib() == room - 512
    assert tenant.allocate(room) == 0


def test_a_graph_is_charged_for_the_most_that_it_holds_at_once(machine):
    tenant = machine.share(LIMIT).start()
    room = tenant.free_mib()
    tenant.run("""
def record(on):
    for _ in range(20):
        cuda.cuMemFreeAsync(pointer(cuda.cuMemAllocAsync, 512 * MIB, on), on)
graph, _ = capture(record)
for _ in range(3):
    cuda.cuGraphLaunch(graph, None)
""")
    assert tenant.free_mib() == room - 512


def test_host_and_imported_memory_is_not_charged(machine):
    share = machine.share(3072)
    owner, importer = share.start(), share.start()
    ticket = owner.run("""
ticket = (ctypes.c_ubyte * 64)()
cuda.cuIpcGetMemHandle(ticket, pointer(cuda.cuMemAlloc_v2, 512 * MIB))
result = list(ticket)
""")
    room = importer.free_mib()
    importer.run(f"""
class Ticket(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]
out(cuda.cuIpcOpenMemHandle_v2, Ticket((ctypes.c_ubyte * 64)(*{ticket})), 1, kind=U64)
out(cuda.cuMemAllocHost_v2, c_size_t(256 * MIB))
handle(256 * MIB, location=3)
""")
    assert importer.free_mib() == room


def test_the_governor_brings_the_charge_to_what_the_card_shows(machine, figure):
    before = machine.used_mib()
    share = machine.share(LIMIT, governed=True)
    tenant = share.start()
    tenant.allocate(100)
    on_card = machine.used_mib() - before
    eventually(lambda: abs(LIMIT - tenant.free_mib() - on_card) <= 10, seconds=5)
    (process,) = share.ledger.processes()
    figure(
        f"context estimated at {process.estimated // MIB} MiB, corrected by {process.correction // MIB} MiB"
    )


@pytest.mark.parametrize("racers", ["threads", "processes"])
def test_racers_never_pass_the_limit(machine, program, racers, figure):
    share = machine.share(6144)
    done = subprocess.run(
        [program("race"), racers, "1000"], env=share.environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "1000 trials, 0 over the limit, 0 left short\n"), done.stderr
    figure(done.stdout.strip())
