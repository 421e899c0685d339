"""The sandbox's first process. It starts the cluster's programs, and starts each again if it ends.

It also carries connections from a loopback port of the host to the API server, so that any kubectl works.
"""

import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from dra_driver.sandbox.isolation import isolate
from dra_driver.sandbox.state import Sandbox

RESTART_SECONDS = 0.5


def main(sandbox: Sandbox, listener: socket.socket) -> None:
    lock = sandbox.marker.open("a")
    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    plan = json.loads((sandbox.folder / "plan.json").read_text())
    isolate(sandbox.folder, plan["device_nodes"])
    threading.Thread(target=_accept, args=(listener,), daemon=True).start()

    def start(name: str) -> subprocess.Popen[bytes]:
        with sandbox.log(name).open("ab") as log:
            process = subprocess.Popen(plan["programs"][name], stdout=log, stderr=log)
        Path("/run", f"{name}.pid").write_text(str(process.pid))
        return process

    running = {name: start(name) for name in plan["programs"]}
    while True:
        pid, _ = os.wait()  # as the first process, it also collects every orphan
        for name, process in running.items():
            if process.pid == pid:
                process.returncode = 1
                time.sleep(RESTART_SECONDS)
                running[name] = start(name)


def _accept(listener: socket.socket) -> None:
    while True:
        with suppress(OSError):
            threading.Thread(target=_forward, args=(listener.accept()[0],), daemon=True).start()


def _forward(outside: socket.socket) -> None:
    with suppress(OSError), outside, socket.create_connection(("127.0.0.1", 443)) as inside:
        for end in (inside, outside):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=_copy, args=(inside, outside), daemon=True)
        answers.start()
        _copy(outside, inside)
        answers.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    main(Sandbox(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))
