"""Reproducible uniform noise: one stream for each seed and index."""

import math

import numpy as np
import torch
from torch import Tensor

from revgen.core import cuda
from revgen.errors import check_integer

MAX_KEY = 2**64 - 1
MAX_INDEX = 2**61
PURPOSES = {"sample": 0, "class": 2**62, "encode": 2**63, "vary": 2**63 + 2**62}
"""Where each purpose's streams start, so that none of them shares a stream with another."""


def streams(purpose: str, first: int, n: int) -> range:
    """The streams of images number `first` to `first + n - 1`."""
    check_integer("first", first, 0, MAX_INDEX)
    check_integer("n", n, 1, MAX_INDEX)
    start = PURPOSES[purpose] + int(first)
    return range(start, start + int(n))


def uniform(
    seed: int, indices: range, shape: tuple[int, ...], device: torch.device | str = "cpu"
) -> Tensor:
    """float32 noise strictly inside (0, 1), of shape (len(indices), *shape).

    Row i is the start of the Philox stream with the key (seed, i), so it depends on nothing
    else, and no two pairs share a stream. A GPU makes the very same numbers itself.
    """
    check_integer("seed", seed, 0, MAX_KEY)
    size = math.prod(shape)
    if kernels := cuda.kernels(torch.empty(0, dtype=torch.float32, device=device)):
        return kernels.uniform(seed, indices, size, device).view(len(indices), *shape)
    words = np.empty((len(indices), (size + 1) // 2), "<u8")
    for row, index in zip(words, indices, strict=True):
        row[:] = np.random.Philox(key=np.array([seed, index], np.uint64)).random_raw(len(row))
    cells = (words.view("<u4")[:, :size] >> 9).astype(np.float32)
    return torch.from_numpy(cells).add_(0.5).mul_(2.0**-23).view(len(indices), *shape).to(device)
