"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import revgen
from benchmarks.pixels import as_bytes
from revgen.core import noise, normal
from revgen.images.sampling import Sampling


def seconds(function: Callable[[], Any], repeats: int = 5) -> float:
    """The median time of a call, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


@torch.inference_mode()
def eager_sample(model: revgen.ImageModel, n: int, **options: Any) -> torch.Tensor:
    """One batch from the same noise to the same bytes as `model.sample`, without a CUDA graph."""
    z = normal.quantile(noise.uniform(0, range(n), model.noise_shape(), model.device))
    return as_bytes(Sampling(**options).render(model, z, model.condition(None, n)))


def report(name: str, figure: str, target: str = "") -> None:
    print(f"{name:<66}{figure:>20}   {target}", flush=True)
