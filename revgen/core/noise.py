"""Reproducible uniform noise, with an independent stream for each seed and image index."""

import math

import numpy as np
import torch
from torch import Tensor

from revgen.core import cuda
from revgen.errors import check_integer

MAX_KEY = 2**64 - 1
MAX_INDEX = 2**61
PURPOSES = {"sample": 0, "class": 2**62, "encode": 2**63, "vary": 2**63 + 2**62}
"""The first stream index for each use of noise. The ranges are far apart, so they never overlap."""


def streams(purpose: str, first: int, n: int) -> range:
    """Return the stream indices for the images numbered `first` to `first + n - 1`."""
    check_integer("first", first, 0, MAX_INDEX)
    check_integer("n", n, 1, MAX_INDEX)
    start = PURPOSES[purpose] + int(first)
    return range(start, start + int(n))


def uniform(
    seed: int, indices: range, shape: tuple[int, ...], device: torch.device | str = "cpu"
) -> Tensor:
    """Return float32 noise strictly inside (0, 1), with shape (len(indices), *shape).

    The row for index i is the start of the Philox stream with the key (seed, i), so it does not
    depend on the batch size or on other rows. A GPU generates exactly the same numbers.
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
