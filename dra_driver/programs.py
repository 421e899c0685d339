"""Runs other programs, turning their absence or failure into one clear message."""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from dra_api.errors import AliquotError

Command = Sequence[str | Path]


def find_program(name: str, package: str) -> Path:
    # An ordinary user's PATH, and sudo's on some systems, leaves out the sbin folders.
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if found is None:
        raise AliquotError(f"the program `{name}` is missing. Install the {package} package and try again.")
    return Path(found)


def run_program(
    command: Command,
    *,
    stdin: str = "",
    cwd: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Returns standard output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, input=stdin, cwd=cwd, env=environment, capture_output=True, text=True)
    except OSError as error:
        raise AliquotError(f"can't run {words[0]}: {error.strerror}") from error
    if done.returncode != 0:
        said = last_lines(done.stderr or done.stdout)
        raise AliquotError(f"`{shlex.join(words)}` failed with status {done.returncode}:\n{said}")
    return done.stdout


def last_lines(text: str, count: int = 8) -> str:
    return "\n".join(f"  {line}" for line in text.strip().splitlines()[-count:])


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise AliquotError(f"can't run {command[0]}: {error.strerror}") from error
