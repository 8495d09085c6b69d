"""Distances between samples of vectors."""

import torch
from torch import Tensor


def sliced_wasserstein(a: Tensor, b: Tensor, directions: int = 32) -> float:
    """The Wasserstein-1 distance of equally many rows, averaged over fixed random projections."""
    axes = torch.randn(directions, a.shape[1], generator=torch.Generator().manual_seed(0))
    axes = torch.nn.functional.normalize(axes)
    first, second = ((axes @ x.T.float()).numpy() for x in (a, b))
    first.sort(), second.sort()  # NumPy sorts several times as fast as torch.
    return float(abs(first - second).mean())
