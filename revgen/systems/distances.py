"""Distances between samples of vectors."""

import numpy as np
import torch
from torch import Tensor

DIRECTIONS = 32


def sliced_wasserstein(a: Tensor, b: Tensor) -> float:
    """Average the Wasserstein-1 distance over fixed random projections. Both have shape (N, n)."""
    axes = torch.randn(DIRECTIONS, a.shape[1], generator=torch.Generator().manual_seed(0))
    axes = torch.nn.functional.normalize(axes)
    # NumPy sorts several times as fast as torch.
    first, second = (np.sort((axes @ x.T.float()).numpy()) for x in (a, b))
    return float(abs(first - second).mean())
