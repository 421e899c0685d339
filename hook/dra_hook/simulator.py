"""Lays out a node of simulated GPUs: a driver tree, a description of the cards, and their shared state."""

import hashlib
import platform
import re
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dra_api.amounts import MIB
from dra_api.errors import AliquotError
from dra_hook.libraries import library_path

CONTAINER_FOLDER = "/.aliquot-sim"  # where the libraries look when ALIQUOT_SIM_DIR is unset
MAX_GPUS = 16


@dataclass(frozen=True)
class Model:
    product: str
    memory_mib: int  # what processes can use
    reserved_mib: int
    context_mib: int
    multiprocessors: int
    threads_per_multiprocessor: int
    compute_capability: str
    architecture: int  # NVML's number
    reports_memory: bool = True


MODELS = {
    "RTX2060": Model("NVIDIA GeForce RTX 2060", 6144, 0, 96, 30, 1024, "7.5", 6),
    "K40c": Model("Tesla K40c", 11441, 78, 72, 15, 2048, "3.5", 2),
    "A40": Model("NVIDIA A40", 46068, 576, 262, 84, 1536, "8.6", 7),
    "A100": Model("NVIDIA A100-SXM4-80GB", 81920, 764, 414, 108, 2048, "8.0", 7),
    "H100": Model("NVIDIA H100 80GB HBM3", 81559, 480, 520, 132, 2048, "9.0", 9),
    "GB10": Model("NVIDIA GB10", 122570, 0, 170, 48, 1536, "12.1", 10, reports_memory=False),
}


@dataclass(frozen=True)
class Behaviour:
    driver_version: str = "580.95.05"
    sample_ms: int = 167  # NVML documents periods from 1/6 s to 1 s
    noise_percent: int = 2  # a sample is off by up to this much
    per_process_samples: bool = True
    allocation_us: int = 0
    context_ms: int = 0


@dataclass(frozen=True)
class SimulatedGpu:
    uuid: str
    minor: int
    model: Model


@dataclass(frozen=True)
class SimulatedNode:
    folder: Path
    gpus: tuple[SimulatedGpu, ...]

    @property
    def driver_root(self) -> Path:
        return self.folder / "driver"

    @property
    def library_dir(self) -> Path:
        return self.driver_root / "usr" / "lib" / f"{platform.machine()}-linux-gnu"

    @property
    def state_dir(self) -> Path:
        return self.folder / "node"

    def environment(self) -> dict[str, str]:
        """Puts a process on this node."""
        return {"ALIQUOT_SIM_DIR": str(self.state_dir), "LD_LIBRARY_PATH": str(self.library_dir)}


def parse_gpus(text: str) -> list[Model]:
    """Reads a list such as `8xA40` or `2xA40,H100`."""
    known = {name.lower(): model for name, model in MODELS.items()}
    models: list[Model] = []
    for part in text.lower().split(","):
        match = re.fullmatch(r"\s*(?:([1-9][0-9]{0,3})\s*x\s*)?(\w+)\s*", part)
        if match is None or match[2] not in known:
            raise AliquotError(
                f"{part.strip()!r} is not a simulated GPU. The models are {', '.join(MODELS)}; "
                "write one as A40, or several as 8xA40 or 2xA40,H100."
            )
        models += [known[match[2]]] * int(match[1] or 1)
    if len(models) > MAX_GPUS:
        raise AliquotError(f"a simulated node holds up to {MAX_GPUS} GPUs, and {text!r} is {len(models)}.")
    return models


def simulated_uuid(node_name: str, index: int) -> str:
    return f"GPU-{uuid.UUID(bytes=hashlib.sha256(f'{node_name}/{index}'.encode()).digest()[:16])}"


def create_node(folder: Path, models: Sequence[Model], behaviour: Behaviour | None = None) -> SimulatedNode:
    behaviour = behaviour or Behaviour()
    # On real boards a card's minor number is often not its index.
    gpus = (
        SimulatedGpu(simulated_uuid("gpu-node", index), len(models) - 1 - index, model)
        for index, model in enumerate(models)
    )
    node = SimulatedNode(folder, tuple(gpus))
    node.library_dir.mkdir(parents=True)
    for stem in ("libcuda.so", "libnvidia-ml.so"):
        versioned = f"{stem}.{behaviour.driver_version}"
        shutil.copy(library_path(f"{stem}.1"), node.library_dir / versioned)
        (node.library_dir / f"{stem}.1").symlink_to(versioned)
    node.state_dir.mkdir()
    (node.state_dir / "hardware").write_text(_hardware(node.gpus, behaviour))
    (node.state_dir / "state").touch()
    for name, mode in ((".", 0o755), ("hardware", 0o644), ("state", 0o666)):  # for a process of any user
        (node.state_dir / name).chmod(mode)
    return node


def _hardware(gpus: Sequence[SimulatedGpu], how: Behaviour) -> str:
    """The text that sim/node.c reads."""
    timing = (
        how.sample_ms,
        how.noise_percent,
        int(how.per_process_samples),
        how.allocation_us,
        how.context_ms,
    )
    lines: list[tuple[object, ...]] = [("driver", how.driver_version, *timing)]
    for index, gpu in enumerate(gpus):
        model = gpu.model
        bus = (0x10 if 2 * index < len(gpus) else 0x90) + index  # half of the cards on each NUMA node
        sizes = (model.memory_mib + model.reserved_mib, model.reserved_mib, model.context_mib)
        threads = (model.multiprocessors, model.threads_per_multiprocessor)
        kind = (model.compute_capability, model.architecture, int(model.reports_memory), model.product)
        lines.append(("gpu", gpu.uuid, gpu.minor, bus, *(mib * MIB for mib in sizes), *threads, *kind))
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)
