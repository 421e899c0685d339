"""A sandbox's state folder, and how to reach the cluster that runs from it."""

import fcntl
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from dra_api.errors import AliquotError
from dra_driver.programs import Command, find_program, run_program

NODE = "gpu-node"
NAMESPACE = RELEASE = "aliquot"
NODE_ADDRESS = "10.244.0.1"
SERVICE_ADDRESS = "10.96.0.1"  # on the node's bridge too, so that pods reach the API with no kube-proxy
_FLOCK = struct.Struct("hhqqi4x")


@dataclass(frozen=True)
class Sandbox:
    folder: Path

    @classmethod
    def chosen(cls) -> "Sandbox":
        states = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        return cls(Path(os.environ.get("ALIQUOT_SANDBOX_DIR") or states / "aliquot" / "sandbox").absolute())

    @property
    def marker(self) -> Path:
        """Shows that the folder is ours to delete. The sandbox's first process holds a lock on it."""
        return self.folder / "aliquot-sandbox"

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    def log(self, program: str) -> Path:
        return self.folder / "log" / f"{program}.log"

    def pid(self) -> int | None:
        """The first process, which takes all the others with it when it ends."""
        try:
            with self.marker.open("rb") as marker:
                answer = fcntl.fcntl(marker, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError as error:
            raise AliquotError(f"can't read {self.folder}. Run this as the user who started it.") from error
        kind, _, _, _, pid = _FLOCK.unpack(answer)
        if kind != fcntl.F_UNLCK and pid <= 0:
            raise AliquotError(
                f"the sandbox in {self.folder} was started in another container. Use it there."
            )
        return None if kind == fcntl.F_UNLCK else int(pid)

    def environment(self) -> dict[str, str]:
        if self.pid() is None:
            raise AliquotError(
                f"no sandbox is running in {self.folder}. Start one with `aliquot sandbox up`."
            )
        private = {f"HELM_{kind}_HOME": str(self.folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        return {
            **os.environ,
            **private,
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.folder / "kube-cache"),
            "PATH": os.pathsep.join([str(self.folder / "bin"), *os.get_exec_path()]),
        }

    def run(self, *command: str | Path, stdin: str = "") -> str:
        """With the sandbox's kubectl and helm."""
        return run_program(command, stdin=stdin, environment=self.environment())

    def on_node(self, *command: str | Path) -> Command:
        """The command line that runs `command` in the node's namespaces."""
        nsenter = find_program("nsenter", "util-linux")
        return [nsenter, "--target", str(self.pid()), "--mount", "--net", "--pid", "--uts", "--ipc", *command]
