"""Cache entries that are whole or absent, whatever interrupts or races their making."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from dra_api.errors import AliquotError


def cache_dir() -> Path:
    if chosen := os.environ.get("ALIQUOT_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "aliquot")


def cached(name: str, recipe: object, fill: Callable[[Path], None]) -> Path:
    """Returns the folder that `fill` made for this recipe, calling it only if there is none yet."""
    key = f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    folder = cache_dir() / key
    # Filled in place, not renamed: conda writes a prefix's own path into its files.
    whole = folder / ".whole"
    if whole.exists():
        return folder
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        with (cache_dir() / f".{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not whole.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                whole.touch()
    except OSError as error:
        raise AliquotError(
            f"can't write {name} to the cache {cache_dir()}: {error}. "
            "Make room there, or name another folder in ALIQUOT_CACHE_DIR."
        ) from error
    return folder
