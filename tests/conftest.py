import tempfile
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from dra_hook.libraries import library_path
from tests.support.compiler import PROGRAMS, compile_c
from tests.support.machine import Machine

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run tests/gpu on this machine's first GPU")


@pytest.fixture
def simulate(tmp_path):
    """Makes a machine with simulated GPUs."""
    with ExitStack() as stack:

        def make(gpus="RTX2060", **behaviour):
            folder = Path(tempfile.mkdtemp(dir=tmp_path))
            return stack.enter_context(closing(Machine(folder, gpus, **behaviour)))

        yield make


@pytest.fixture
def machine(simulate):
    return simulate()


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Compiles one of tests/hook/programs, linked to libcuda."""
    folder = tmp_path_factory.mktemp("programs")

    @cache
    def build(name, *flags):
        output = Path(tempfile.mkdtemp(dir=folder)) / name
        return compile_c(output, PROGRAMS / f"{name}.c", library_path("libcuda.so.1"), *flags)

    return build
