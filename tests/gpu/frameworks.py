"""Run as a program, by a Python that has the framework: one check, which prints its figures as JSON.

NVIDIA's CUDA runtime accepts only a genuine driver, so none of this can run on the simulator.
"""

import json
import sys
import time

MIB = 1 << 20
CHUNK = 128 * MIB


def fill(allocate, out_of_memory):
    """Allocates until refused, tells the test, and then frees everything and goes on."""
    kept = []
    try:
        while len(kept) < 256:
            kept.append(allocate())
    except out_of_memory:
        print(json.dumps({"filled_mib": len(kept) * CHUNK // MIB}), flush=True)
        sys.stdin.readline()  # the test now reads the card
    else:
        sys.exit("no allocation was refused")
    kept.clear()


def pytorch():
    import torch

    image = torch.ones(8, 3, 224, 224, device="cuda")
    convolve = torch.nn.Conv2d(3, 64, 3).cuda()  # brings in cuDNN
    expected = convolve(image).sum().item()
    (image.flatten()[:4096].view(64, 64) @ image.flatten()[:4096].view(64, 64)).sum().item()  # and cuBLAS
    fill(lambda: torch.ones(CHUNK, dtype=torch.uint8, device="cuda"), torch.cuda.OutOfMemoryError)
    torch.cuda.empty_cache()
    assert abs(convolve(image).sum().item() - expected) <= 1e-3 * abs(expected)
    return {"total_mib": torch.cuda.mem_get_info()[1] // MIB}


def pytorch_graphs():
    import torch

    values, graph = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            values += torch.ones_like(values)
    for _ in range(100):
        graph.replay()
    assert values[0].item() == 1000
    return pytorch()


def jax():
    import jax

    assert jax.devices()[0].platform == "gpu"
    fill(lambda: jax.numpy.ones(CHUNK, "uint8").block_until_ready(), (RuntimeError, ValueError))
    assert int(jax.numpy.arange(10).sum()) == 45
    return {}


def cupy():
    import cupy

    fill(lambda: cupy.ones(CHUNK, "uint8"), cupy.cuda.memory.OutOfMemoryError)
    cupy.get_default_memory_pool().free_all_blocks()
    assert int(cupy.arange(10).sum()) == 45
    return {"total_mib": cupy.cuda.runtime.memGetInfo()[1] // MIB}


def triton():
    import torch
    import triton
    import triton.language

    globals()["tl"] = triton.language  # Triton looks a kernel's names up in its module

    @triton.jit
    def add_one(values):
        places = values + tl.arange(0, 1024)  # noqa: F821
        tl.store(places, tl.load(places) + 1)  # noqa: F821

    values = torch.zeros(1024, device="cuda")
    for _ in range(100):
        add_one[(1,)](values)
    assert values[0].item() == 100
    return pytorch()


def throughput():
    import torch

    def per_second(step):
        for seconds in (3, 4):  # the first is a warm-up
            began, done = time.monotonic(), 0
            while time.monotonic() - began < seconds:
                for _ in range(20):
                    step()
                torch.cuda.synchronize()
                done += 20
        return done / (time.monotonic() - began)

    matrix, small = torch.ones(4096, 4096, device="cuda", dtype=torch.half), torch.ones(64, device="cuda")
    return {"matmul": per_second(lambda: matrix @ matrix), "small": per_second(lambda: small.add_(1))}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()), flush=True)
