"""Where things are on the node. The plugin sees the folders that it writes at their host paths."""

from dataclasses import dataclass
from pathlib import Path

from dra_api.names import DRIVER, Allocator


@dataclass(frozen=True)
class Settings:
    node: str
    allocator: Allocator = "controller"
    host_root: Path = Path("/")  # where the plugin sees the host's files
    driver_root: Path | None = None  # on the host; None to look in the usual places
    kubelet_dir: Path = Path("/var/lib/kubelet")
    cdi_dir: Path = Path("/var/run/cdi")
    run_dir: Path = Path("/var/run/aliquot")

    @property
    def state_dir(self) -> Path:
        return self.kubelet_dir / "plugins" / DRIVER

    @property
    def service_socket(self) -> Path:
        return self.state_dir / "dra.sock"

    @property
    def registration_socket(self) -> Path:
        return self.kubelet_dir / "plugins_registry" / f"{DRIVER}-reg.sock"

    @property
    def shares_dir(self) -> Path:
        """In memory: a mapped file on a disk stalls its writers while it is flushed."""
        return self.run_dir / "shares"
