"""Two jobs that each need 90% of a simulated card: in sequence, with no turns, and with turns."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dra_api.amounts import MIB
from dra_driver.console import results
from dra_driver.sandbox.images import WORKLOAD_SCRIPT
from dra_hook.governor.turns import DEFAULT_TURN
from dra_hook.local import hooked_environment, local_shares
from dra_hook.share import Limits
from dra_hook.simulator import MODELS, Behaviour, create_node

CARD = MODELS["RTX2060"]
NEEDED_MIB = CARD.memory_mib * 9 // 10
# A simulated kernel takes a millisecond.
JOBS = {"on the GPU alone": ["launch=90000"], "half on the CPU": ["launch=15000", "sleep=15"] * 3}
TARGETS = {"on the GPU alone": 1.1, "half on the CPU": 1.0}
WAYS = ("one after the other", "no turns", "turns")


def run(job: str, way: str) -> float:
    """On a node of its own. NVML can be loaded only once, so each run has its own process."""
    with tempfile.TemporaryDirectory() as folder:
        node = create_node(Path(folder), [CARD])
        command = [sys.executable, "-m", "benchmarks.swap", job, way, node.gpus[0].uuid]
        return float(subprocess.check_output(command, env=os.environ | node.environment()))


def run_here(job: str, way: str, uuid: str) -> float:
    import pynvml

    pynvml.nvmlInit()
    command = [sys.executable, str(WORKLOAD_SCRIPT), f"allocate={NEEDED_MIB - CARD.context_mib}", *JOBS[job]]
    with local_shares() as shares, ThreadPoolExecutor(1 if way == WAYS[0] else 2) as pool:
        if way == "no turns":  # a card that it takes to be large enough
            shares.governor.swap.card_mib = 10 * CARD.memory_mib
        limits = Limits(uuid, CARD.memory_mib * MIB, swap=way != WAYS[0])
        environments = [hooked_environment(shares.add(limits).parent, os.environ) for _ in range(2)]
        began = time.monotonic()
        outputs = list(
            pool.map(lambda environment: subprocess.check_output(command, env=environment), environments)
        )
        if not all(b"CUDA_SUCCESS" in output for output in outputs):
            raise SystemExit("a job didn't get its memory")
        return time.monotonic() - began


def main() -> None:
    results.print(
        f"Simulated: two jobs of {NEEDED_MIB} MiB on a card of {CARD.memory_mib} MiB, "
        f"a bus of {Behaviour.bus_gb_per_s} GB/s, and turns of {DEFAULT_TURN:.0f} s."
    )
    cases = [(job, way) for job in JOBS for way in WAYS]
    with ThreadPoolExecutor(len(cases)) as pool:  # they mostly sleep
        seconds = dict(zip(cases, pool.map(lambda case: run(*case), cases), strict=True))
    for (job, way), taken in seconds.items():
        ratio = taken / seconds[job, WAYS[0]]
        verdict = f" (target {TARGETS[job]}, {'met' if ratio < TARGETS[job] else 'MISSED'})" * (
            way == "turns"
        )
        results.print(f"  {job}, {way}: {taken:.0f} s, ratio {ratio:.2f}{verdict}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(run_here(*sys.argv[1:]))
    else:
        main()
