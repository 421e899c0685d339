"""Finds the NVIDIA driver's files on the host: on a plain host, under the GPU Operator, or on GKE."""

import ctypes
import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dra_api.errors import AliquotError
from dra_hook.mounts import Mount

TRIPLET = f"{platform.machine()}-linux-gnu"
USUAL_ROOTS = (Path("/run/nvidia/driver"), Path("/home/kubernetes/bin/nvidia"), Path("/"))
_LIBRARY_DIRS = (f"usr/lib/{TRIPLET}/nvidia/current", f"usr/lib/{TRIPLET}", "usr/lib64", "lib64", "usr/lib")
_PROGRAM_DIRS = ("usr/lib/nvidia/current", "usr/bin", "bin")
# The default search paths of Debian's and Red Hat's loaders, so that no image needs a cache or a variable.
_CONTAINER_DIRS = (f"/usr/lib/{TRIPLET}", "/usr/lib64")
_CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")

# The names by which programs load each library. The driver loads the others by their full version.
_LOADED_AS = {
    "libcuda": (".so.1", ".so"),
    "libcudadebugger": (".so.1",),
    "libnvcuvid": (".so.1",),
    "libnvidia-allocator": (".so.1",),
    "libnvidia-cfg": (".so.1",),
    "libnvidia-encode": (".so.1",),
    "libnvidia-gpucomp": (),
    "libnvidia-ml": (".so.1",),
    "libnvidia-nvvm": (".so.4",),
    "libnvidia-opencl": (".so.1",),
    "libnvidia-opticalflow": (".so.1",),
    "libnvidia-pkcs11": (),
    "libnvidia-pkcs11-openssl3": (),
    "libnvidia-ptxjitcompiler": (".so.1",),
}


class NoDriver(AliquotError):
    pass


@dataclass(frozen=True)
class Driver:
    """Paths are the host's."""

    host_root: Path
    root: Path
    version: str
    library_dir: Path

    def seen_here(self, path: Path) -> Path:
        return self.host_root / path.relative_to("/")

    def has(self, path: Path) -> bool:
        """Whether the host has it. A link counts unfollowed, as it may be absolute."""
        return os.path.lexists(self.seen_here(path))

    def load_nvml(self) -> None:
        """pynvml asks the loader for the library by name, and then gets this one."""
        path = self.seen_here(self.library_dir / f"libnvidia-ml.so.{self.version}")
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            raise NoDriver(f"can't load {path}: {error}") from error

    def mounts(self) -> list[Mount]:
        found = {
            f"{stem}.so.{self.version}": [stem + ending for ending in endings or (f".so.{self.version}",)]
            for stem, endings in _LOADED_AS.items()
        } | {"libnvidia-nvvm70.so.4": ["libnvidia-nvvm70.so.4"]}
        mounts = [
            Mount(path, f"{folder}/{name}")
            for file_name, names in found.items()
            for path in self._regular_files([self.library_dir, self.root / "usr/lib" / TRIPLET], file_name)[
                :1
            ]
            for name in names
            for folder in _CONTAINER_DIRS
        ]
        programs = self._regular_files([self.root / folder for folder in _PROGRAM_DIRS], "nvidia-smi")
        return mounts + [Mount(path, "/usr/bin/nvidia-smi") for path in programs[:1]]

    def device_node(self, name: str) -> Path:
        """The GPU Operator's driver container makes the nodes under its own root."""
        own = self.root / "dev" / name
        return own if self.seen_here(own).exists() else Path("/dev", name)

    def control_nodes(self) -> list[str]:
        return [name for name in _CONTROL_NODES if self.seen_here(self.device_node(name)).exists()]

    def create_control_nodes(self) -> None:
        """A plain host has no /dev/nvidia-uvm until it has run CUDA, and a container can't make it."""
        programs = self._regular_files([self.root / folder for folder in _PROGRAM_DIRS], "nvidia-modprobe")
        if programs and "nvidia-uvm" not in self.control_nodes():
            inside = Path("/", programs[0].relative_to(self.root))
            with suppress(
                OSError, subprocess.TimeoutExpired
            ):  # the caller reports nodes that are still missing
                subprocess.run(["chroot", self.seen_here(self.root), inside, "-u", "-c", "0"], timeout=30)

    def capability_nodes(self, minor: int, gpu_instance: int, compute_instance: int) -> list[str]:
        """The device nodes that open one MIG instance."""
        tables = [
            self.seen_here(root / "proc/driver/nvidia-caps/mig-minors") for root in (self.root, Path("/"))
        ]
        words = next((table.read_text() for table in tables if table.exists()), "").split()
        minors, prefix = dict(zip(words[::2], words[1::2], strict=False)), f"gpu{minor}/gi{gpu_instance}"
        try:
            names = (f"{prefix}/access", f"{prefix}/ci{compute_instance}/access")
            return [f"nvidia-caps/nvidia-cap{minors[name]}" for name in names]
        except KeyError as error:
            raise AliquotError(
                f"the driver lists no MIG capability {error}. Create the instance again."
            ) from error

    def _regular_files(self, folders: list[Path], name: str) -> list[Path]:
        # A link may be absolute, and would then lead into the plugin's own image.
        seen = ((folder / name, self.seen_here(folder / name)) for folder in folders)
        return [path for path, here in seen if here.is_file() and not here.is_symlink()]


def find_driver(host_root: Path, driver_root: Path | None) -> Driver:
    roots = (driver_root,) if driver_root else USUAL_ROOTS
    for root in roots:
        for folder in _LIBRARY_DIRS:
            here = host_root / root.relative_to("/") / folder
            if version := _version_in(here):
                return Driver(host_root, root, version, root / folder)
    raise NoDriver(
        f"no NVIDIA driver under {', '.join(map(str, roots))}. "
        "If this node has one elsewhere, name its root in the chart value driverRoot."
    )


def _version_in(folder: Path) -> str | None:
    """An upgrade may leave several versions, and the .so.1 link names the one in use."""
    link = folder / "libnvidia-ml.so.1"
    linked = [folder / link.readlink().name] if link.is_symlink() else []
    for path in [*linked, *sorted(folder.glob("libnvidia-ml.so.*"), reverse=True)]:
        match = re.fullmatch(r"libnvidia-ml\.so\.(\d+\.[\d.]+)", path.name)
        if match and path.is_file() and (folder / f"libcuda.so.{match[1]}").is_file():
            return match[1]
    return None
