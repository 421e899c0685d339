"""The claims that the allocator's benchmarks place."""

import math
import random
from collections.abc import Iterable

from dra_api.names import DRIVER, Allocator
from dra_api.objects.meta import Json
from dra_api.share import share_config
from dra_hook.simulator import MODELS

MODEL = "A100"
GPUS = f"8x{MODEL}"
SIZES_GI = (2, 4, 8, 10, 16, 20, 24, 40)


def sizes(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(SIZES_GI, k=count)


def fewest_gpus(sizes_gi: Iterable[int]) -> int:
    return math.ceil(sum(sizes_gi) * 1024 / MODELS[MODEL].memory_mib)


def claim(name: str, size_gi: int, allocator: Allocator = "controller") -> Json:
    amounts = {"memory": f"{size_gi}Gi"}
    by_capacity = {"capacity": {"requests": amounts}} if allocator == "scheduler" else {}
    devices = {
        "requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER, **by_capacity}}],
        "config": [] if by_capacity else [share_config(amounts)],
    }
    return {"metadata": {"name": name}, "spec": {"devices": devices}}


def pod(name: str) -> Json:
    container = {"name": "main", "image": "never-pulled", "resources": {"claims": [{"name": "gpu"}]}}
    spec = {"containers": [container], "resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}
    return {"metadata": {"name": name}, "spec": spec | {"automountServiceAccountToken": False}}
