"""Waits for something to come about in a cluster."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def poll(look: Callable[[], T], seconds: float, every: float = 0.2) -> T:
    """The first true thing that `look` gives, or its last answer once the time is up."""
    deadline = time.monotonic() + seconds
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(every)
    return found
