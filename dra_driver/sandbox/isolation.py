"""Turns fresh namespaces into a node that can't change the host."""

import ctypes
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from dra_driver.sandbox.state import NODE, NODE_ADDRESS, SERVICE_ADDRESS

BRIDGE = "cni0"
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE, _SHARED = 1, 32, 4096, 8192, 16384, 1 << 18, 1 << 20
_ADD_BRIDGE, _SET_FLAGS, _SET_ADDRESS, _SET_NETMASK, _SET_HARDWARE = 0x89A0, 0x8914, 0x8916, 0x891C, 0x8924
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
# The kubelet would set these for the whole host. It finds its own values, and writes nothing.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_libc = ctypes.CDLL(None, use_errno=True)


def isolate(folder: Path, gpu_nodes: Iterable[str]) -> None:
    socket.sethostname(NODE)
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    _mount("proc", "/proc", "proc")
    _mount("tmpfs", "/run", "tmpfs")
    _private_devices(gpu_nodes)
    _private_var(folder)
    _protect_kernel_settings()
    _mount("none", "/", flags=_RECURSIVE | _SHARED)  # among our own mounts only, as volumes need
    _network()


def rehearse() -> None:
    """Tries each right that `isolate` needs."""
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    _mount("proc", "/proc", "proc")
    _mount("tmpfs", "/run", "tmpfs")
    _private_devices([])
    _network()


def _mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = (os.fsencode(word) for word in (source, target, kind))
    if _libc.mount(*words, ctypes.c_ulong(flags), options.encode() or None) != 0:
        raise OSError(ctypes.get_errno(), f"can't mount {target}: {os.strerror(ctypes.get_errno())}")


def _private_devices(gpu_nodes: Iterable[str]) -> None:
    """Privileged pods get all of /dev, so it holds none of the host's disks or real GPUs."""
    staging = Path("/run/dev")
    staging.mkdir()
    _mount("tmpfs", staging, "tmpfs", options="mode=755")
    for name, number in (_DEVICES | dict.fromkeys([*gpu_nodes, "kmsg"], _DEVICES["null"])).items():
        (staging / name).parent.mkdir(exist_ok=True)
        os.mknod(staging / name, stat.S_IFCHR, os.makedev(*number))
        (staging / name).chmod(0o666)
    for name, kind, options in (("pts", "devpts", "newinstance,ptmxmode=0666"), ("shm", "tmpfs", "")):
        (staging / name).mkdir()
        _mount(kind, staging / name, kind, options=options)
    (staging / "ptmx").symlink_to("pts/ptmx")
    (staging / "fd").symlink_to("/proc/self/fd")
    _mount(staging, "/dev", flags=_MOVE)


def _private_var(folder: Path) -> None:
    """The kubelet's usual paths lead into the state folder. The rest stays, as a home folder may be there."""
    host, ours = Path("/run/host-var-lib"), folder / "var-lib"
    host.mkdir()
    _mount("/var/lib", host, flags=_BIND | _RECURSIVE)
    _mount("tmpfs", "/var/lib", "tmpfs", options="mode=755")
    needed = {
        path.parts[3]
        for path in map(Path, [str(folder), *_search_paths()])
        if path.is_relative_to("/var/lib")
    }
    for source in [*(host / name for name in needed), ours / "kubelet", ours / "cni"]:
        Path("/var/lib", source.name).mkdir(exist_ok=True)
        source.mkdir(parents=True, exist_ok=True)
        _mount(source, Path("/var/lib", source.name), flags=_BIND | _RECURSIVE)
    _mount(folder / "log", "/var/log", flags=_BIND)


def _search_paths() -> list[str]:
    return [*os.get_exec_path(), __file__, os.__file__]


def _protect_kernel_settings() -> None:
    for name, value in _KUBELET_SYSCTLS.items():
        if Path("/proc/sys", name).exists():
            stand_in = Path("/run", name.replace("/", "."))
            stand_in.write_text(f"{value}\n")
            _mount(stand_in, Path("/proc/sys", name), flags=_BIND)
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, target, kind, *_ = line.split()
        if kind in ("cgroup", "cgroup2") and target.startswith("/sys/"):
            _mount("none", target, flags=_REMOUNT | _BIND | _READ_ONLY)


def _network() -> None:
    with socket.socket() as control:

        def configure(interface: str, request: int, value: bytes) -> None:
            fcntl.ioctl(control, request, struct.pack("16s24s", interface.encode(), value))

        def address(text: str) -> bytes:
            return struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(text))

        configure(BRIDGE, _ADD_BRIDGE, b"")
        # Without an address of its own, a bridge changes it as pods come and go.
        configure(BRIDGE, _SET_HARDWARE, struct.pack("H6s", 1, b"\x02\0\0\0\0\x01"))
        configure(BRIDGE, _SET_ADDRESS, address(NODE_ADDRESS))
        configure(BRIDGE, _SET_NETMASK, address("255.255.0.0"))
        for interface in ("lo", BRIDGE):
            configure(interface, _SET_FLAGS, struct.pack("H", 1))
        configure(f"{BRIDGE}:api", _SET_ADDRESS, address(SERVICE_ADDRESS))
        configure(f"{BRIDGE}:api", _SET_NETMASK, address("255.255.255.255"))
