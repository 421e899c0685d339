"""`make test-gpu` itself, with the simulator standing where a real driver would."""

import os
import re
import subprocess
import sys

from tests.support.compiler import ROOT


def run_gpu_suite(environment, tmp_path):
    checks = "every_report or steps_that_the_hook or cupy"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "tests/gpu",
        "--real-gpu",
        "-k",
        checks,
        f"--basetemp={tmp_path}/inner",
    ]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_it_ends_in_one_table_with_the_card_the_figures_and_what_was_not_run(machine, tmp_path):
    done = run_gpu_suite(machine.environment | {"ALIQUOT_TEST_PYTHON": sys.executable}, tmp_path)
    assert done.returncode == 0, done.stdout
    assert "NVIDIA GeForce RTX 2060, driver 580.95.05" in done.stdout
    assert re.search(r"passed +. context 96 MiB", done.stdout)
    assert re.search(r"not run . \S+ has no cupy", done.stdout)


def test_with_no_card_nothing_passes(machine, tmp_path):
    done = run_gpu_suite(
        os.environ | machine.node.environment() | {"ALIQUOT_SIM_DIR": str(tmp_path / "none")}, tmp_path
    )
    assert done.returncode != 0
    assert len(re.findall(r"not run . NVML doesn't start", done.stdout)) == 3
