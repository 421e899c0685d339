"""Compiles the C libraries into the package, for wheels and editable installs alike."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileLibraries(BuildHookInterface[Any, Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        subprocess.run([sys.executable, Path(self.root, "hook", "compile_libraries.py")], check=True)
