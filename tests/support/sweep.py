"""Run as a program, with the hook preloaded: asks a driver for every name, version and flag.

Prints, for each exported symbol that the driver answered with, what the hook answered in its place, and the
first question that got that answer.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from ctypes import byref, c_int, c_uint64, c_void_p
from itertools import product

LOOK_UP = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, c_void_p, c_int, c_uint64, c_void_p)
VERSIONS = [major * 1000 + minor * 10 for major in range(2, 15) for minor in range(10)]


def exports(path):
    """Addresses by name, worked out from the file, since dlsym is what is being tested."""
    table = subprocess.run(
        [os.environ["READELF"], "--wide", "--dyn-syms", path], capture_output=True, text=True
    ).stdout
    offsets = {
        name: int(at, 16) for at, name in re.findall(r": (\w+) +\w+ FUNC +\w+ +\w+ +\d+ (cu[A-Z]\w+)", table)
    }
    with open("/proc/self/maps") as maps:
        base = min(int(line.partition("-")[0], 16) for line in maps if line.rstrip().endswith(path))
    return {name: base + offset for name, offset in offsets.items()}


def main(driver_path, hook_path):
    library = ctypes.CDLL(driver_path)
    initialised = library.cuInit(0) == 0
    driver, hook = exports(driver_path), exports(hook_path)
    names = {address: name for name, address in driver.items()}
    names |= {address: f"hook:{name}" for name, address in hook.items()}

    def ask(look_up, *question):
        address, status = c_void_p(), c_int()
        result = look_up(question[0].encode(), byref(address), *question[1:], byref(status))
        return (result, status.value), names.get(address.value, address.value)

    bases = {re.sub(r"(_v\d+)?(_pt[sd][sz])?$", "", name) for name in driver} | {
        "",
        "cuMemAlloc_v2",
        "cuNothing",
    }
    questions = list(product(sorted(bases), VERSIONS, (0, 1, 2)))
    answers, disagreements = {}, []
    for entry in ("cuGetProcAddress", "cuGetProcAddress_v2"):
        real, hooked = LOOK_UP(driver[entry]), LOOK_UP(hook[entry])
        for question in questions:
            (expected, symbol), (got, given) = ask(real, *question), ask(hooked, *question)
            if got != expected:
                disagreements.append(question)
            answers.setdefault(symbol, {}).setdefault(given, question)
    by_dlsym = {name: names[ctypes.cast(getattr(library, name), c_void_p).value] for name in driver}
    report = {"lookups": 2 * len(questions), "disagreements": disagreements, "answers": answers}
    print(json.dumps(report | {"dlsym": by_dlsym, "wrapped": sorted(hook), "initialised": initialised}))


if __name__ == "__main__":
    main(*sys.argv[1:])
