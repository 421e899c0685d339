"""Removes everything of ours from the node, for an uninstall."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from dra_api.names import DRIVER
from dra_kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

# A folder can't be removed through the mount of itself that the pod has, so this goes by the host's own view.
HOST_VIEW = Path("/proc/1/root")


def clean_node(settings: Settings) -> None:
    for spec in settings.cdi_dir.glob(f"{DRIVER}-*.json"):
        spec.unlink()
    for folder in (settings.state_dir, settings.run_dir):
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            (HOST_VIEW / folder.relative_to("/")).rmdir()
    log.info("removed Aliquot's files from the node")
