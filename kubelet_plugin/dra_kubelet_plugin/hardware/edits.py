"""The CDI edits that give a container the driver and a card."""

import logging
from functools import lru_cache
from pathlib import Path

import yaml

from dra_api.objects.meta import Json
from dra_hook.mounts import Mount
from dra_kubelet_plugin.hardware.discovery import Card
from dra_kubelet_plugin.hardware.driver import Driver

log = logging.getLogger(__name__)

# Where `nvidia-ctk cdi generate` and its refresh service write, freshest first.
TOOLKIT_SPECS = ("/run/cdi/nvidia.yaml", "/etc/cdi/nvidia.yaml", "/etc/cdi/nvidia.json")
# Of CDI 0.5.0. A runtime rejects a whole spec for one field that it doesn't know.
_FIELDS = {
    "mounts": ("hostPath", "containerPath", "options", "type"),
    "hooks": ("hookName", "path", "args", "env"),
}


def driver_edits(driver: Driver) -> Json:
    files = _toolkit_edits(driver) or {"mounts": [cdi_mount(mount) for mount in driver.mounts()]}
    nodes = [_node(driver, name) for name in driver.control_nodes()]
    # The variable keeps NVIDIA's runtime, if it is the default, from acting on an image's "all".
    return files | {"deviceNodes": nodes, "env": ["NVIDIA_VISIBLE_DEVICES=void"]}


def card_nodes(driver: Driver, card: Card) -> list[Json]:
    capabilities = driver.capability_nodes(card.minor, *card.instance[1:]) if card.instance else []
    return [_node(driver, name) for name in (f"nvidia{card.minor}", *capabilities)]


def cdi_mount(mount: Mount) -> Json:
    options = ["bind", "ro" if mount.read_only else "rw", "nosuid", "nodev"]
    return {"hostPath": str(mount.host_path), "containerPath": mount.container_path, "options": options}


def _node(driver: Driver, name: str) -> Json:
    return {"path": f"/dev/{name}", "hostPath": str(driver.device_node(name))}


def _toolkit_edits(driver: Driver) -> Json | None:
    """The toolkit's mounts and hooks, if they are for this driver and all there. Never its devices."""
    for path in (driver.seen_here(Path(name)) for name in TOOLKIT_SPECS):
        edits = _read_spec(path, path.stat().st_mtime_ns) if path.is_file() else None
        if edits is None:
            continue
        files = _host_files(edits)
        current = any(file.name == f"libcuda.so.{driver.version}" for file in files)
        if current and all(driver.has(file) for file in files):
            return edits
    return None


def _host_files(edits: Json) -> list[Path]:
    return [
        *(Path(one["hostPath"]) for one in edits["mounts"]),
        *(Path(one["path"]) for one in edits["hooks"]),
    ]


@lru_cache(maxsize=4)
def _read_spec(path: Path, modified_ns: int) -> Json | None:
    try:
        common = yaml.safe_load(path.read_bytes())["containerEdits"]
        edits = {
            kind: [{key: one[key] for key in keys if key in one} for one in common.get(kind) or ()]
            for kind, keys in _FIELDS.items()
        }
        if all(file.is_absolute() for file in _host_files(edits)):
            return edits
        problem: object = "a path is not absolute"
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
        problem = error
    log.warning(
        "using plain mounts, as %s can't be read: %r. Run `nvidia-ctk cdi generate` again.", path, problem
    )
    return None
