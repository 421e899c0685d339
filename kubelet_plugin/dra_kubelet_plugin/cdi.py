"""A claim's CDI spec: what the container runtime adds to each container that uses it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dra_api.grant import Share
from dra_api.names import DRIVER
from dra_api.objects.meta import Json
from dra_hook.mounts import Mount, share_mounts
from dra_kubelet_plugin.driver import Driver

KIND = f"{DRIVER}/share"
VERSION = "0.5.0"  # the lowest with `hostPath`, so that every runtime with CDI reads it


class CdiDevice(NamedTuple):
    share: Share
    folder: Path  # its name is the device's
    minor: int


def share_name(claim_uid: str, share: Share) -> str:
    return f"{claim_uid}_{share.request.replace('/', '.')}_{share.uuid}"


def device_id(claim_uid: str, share: Share) -> str:
    return f"{KIND}={share_name(claim_uid, share)}"


def spec_path(cdi_dir: Path, claim_uid: str) -> Path:
    return cdi_dir / f"{DRIVER}-{claim_uid}.json"


def spec(devices: Sequence[CdiDevice], driver: Driver, hook: Sequence[Mount]) -> Json:
    return {
        "cdiVersion": VERSION,
        "kind": KIND,
        "containerEdits": {
            # Keeps NVIDIA's runtime, if it is the default, from acting on an image's "all".
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [_node(driver, name) for name in driver.control_nodes()],
            "mounts": [_mount(mount) for mount in driver.mounts()],
        },
        "devices": [
            {
                "name": folder.name,
                "containerEdits": {
                    "deviceNodes": [_node(driver, f"nvidia{minor}")],
                    # A whole GPU needs no hook, but its limits file tells one that is there for another card.
                    "mounts": [
                        _mount(one) for one in [*share_mounts(folder), *(() if share.whole else hook)]
                    ],
                },
            }
            for share, folder, minor in devices
        ],
    }


def _node(driver: Driver, name: str) -> Json:
    return {"path": f"/dev/{name}", "hostPath": str(driver.device_node(name))}


def _mount(mount: Mount) -> Json:
    options = ["bind", "ro" if mount.read_only else "rw", "nosuid", "nodev"]
    return {"hostPath": str(mount.host_path), "containerPath": mount.container_path, "options": options}
