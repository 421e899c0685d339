"""The real programs that the sandbox runs, and where each comes from."""

import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from dra_api.errors import AliquotError
from dra_driver.programs import run_program
from dra_driver.sandbox.downloads import conda, debian

KUBERNETES = "1.34.3"
_PACKAGES = (
    *(f"kubernetes-{part} {KUBERNETES}.*" for part in ("server", "node", "client")),
    *("kubernetes-helm 4.2.*", "runc 1.4.*", "cni-plugins 1.3.*"),
)
_CONTAINERD_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")


@dataclass(frozen=True)
class Programs:
    prefix: Path
    etcd: Path
    containerd_dir: Path

    def path(self, name: str) -> Path:
        if name in _CONTAINERD_PROGRAMS:
            return self.containerd_dir / name
        return self.etcd if name == "etcd" else self.prefix / "bin" / name


def kubernetes_prefix() -> Path:
    return conda.install("kubernetes", _PACKAGES)


def fetch_programs() -> Programs:
    etcd = conda.install("etcd", ["etcd 3.4.16.*"]) / "bin" / "etcd"
    return Programs(kubernetes_prefix(), etcd, _containerd_dir())


def _containerd_dir() -> Path:
    """CDI came with containerd 1.7, which conda-forge doesn't have."""
    if found := shutil.which("containerd"):
        folder = Path(found).parent
        version = re.search(r" v?(\d+)\.(\d+)\.", run_program([found, "--version"]))
        complete = all((folder / name).exists() for name in _CONTAINERD_PROGRAMS)
        if complete and version and (int(version[1]), int(version[2])) >= (1, 7):
            return folder
    release = platform.freedesktop_os_release()
    if release["ID"] == "debian":
        return debian.unpack("containerd", ["containerd"], "trixie") / "usr" / "bin"
    if release["ID"] == "ubuntu":
        suite = f"{release['VERSION_CODENAME']}-updates"
        return debian.unpack("containerd", ["containerd"], suite) / "usr" / "bin"
    raise AliquotError(
        "the sandbox needs containerd 1.7 or later, and can download it only on Debian and Ubuntu. "
        "Install your system's containerd package and try again."
    )
