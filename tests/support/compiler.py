"""Compiles the tests' C programs."""

import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "hook" / "programs"


def compile_c(output, *arguments, libc="gnu.2.17", include_first=(), cpu=None):
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{cpu or platform.machine()}-linux-{libc}"]
    includes = [f"-I{folder}" for folder in (*include_first, ROOT / "hook")]
    subprocess.run([*compiler, "-O2", "-Wall", "-Werror", *includes, *arguments, "-o", output], check=True)
    return output
