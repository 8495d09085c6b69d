"""Fills the holes of an image smoothly, with a spline in tension that fades to zero.

The result minimises |L x|^2 + TENSION x.L x + FADE |x|^2 over the unknown pixels, where L is the
Laplacian. That is the conditional mean of a Gaussian field whose spectrum is much like that of
photographs. It is solved approximately, from coarse grids to fine ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.core.compiling import compilable

TENSION, FADE = 0.4, 0.01
ITERATIONS = (16, 8, 4)
"""The conjugate gradient iterations on the finest grids. A CUDA graph needs fixed counts."""


def halved(x: Tensor) -> Tensor:
    """Downscale by averaging 2 by 2 blocks."""
    return F.avg_pool2d(x, 2, ceil_mode=True)


def interpolated(x: Tensor, is_known: Tensor) -> Tensor:
    """Fill in the pixels of images (N, C, H, W) where `is_known`, (N, 1, H, W), is false."""
    sums = [torch.cat([x.where(is_known, 0), is_known.to(x)], 1)]
    while max(sums[-1].shape[2:]) > 2:
        sums.append(halved(sums[-1]))
    filled = torch.zeros_like(sums[-1][:, :-1])
    for level, both in reversed(list(enumerate(sums))):
        total, count = both[:, :-1], both[:, -1:]
        coarse = F.interpolate(filled, both.shape[2:], mode="bilinear").to(x)
        filled = torch.where(count > 0.3, total / count.clamp(min=0.3), coarse)
        if level < len(ITERATIONS):
            filled = _conjugate_gradients(filled, (count <= 0.3).to(x), level)
    return filled


def _conjugate_gradients(x: Tensor, is_free: Tensor, level: int) -> Tensor:
    """Lower the energy by changing the free pixels, on a grid that is 2^level times coarser."""
    direction = residual = -_gradient(x, is_free, level)
    size = _dot(residual, residual)
    for _ in range(ITERATIONS[level]):
        x, residual, direction, size = _iterate(x, residual, direction, size, is_free, level)
    return x


@compilable
def _iterate(
    x: Tensor, residual: Tensor, direction: Tensor, size: Tensor, is_free: Tensor, level: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One iteration, which returns its first four arguments updated. `size` is |residual|^2."""
    curvature = _gradient(direction, is_free, level)
    alpha = size / _dot(direction, curvature)
    residual = residual.addcmul(alpha, curvature, value=-1)
    new_size = _dot(residual, residual)
    new_direction = residual.addcmul(new_size / size, direction)
    return x.addcmul(alpha, direction), residual, new_direction, new_size


def _gradient(x: Tensor, is_free: Tensor, level: int) -> Tensor:
    """Half the gradient of the energy with respect to the free pixels."""
    cell_area, bend = 4**level, _laplacian(x)
    total = _laplacian(bend).add(bend, alpha=TENSION * cell_area)
    return total.add(x, alpha=FADE * cell_area**2) * is_free


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((2, 3), True) + 1e-12


def _laplacian(x: Tensor) -> Tensor:
    p = F.pad(x, (1, 1, 1, 1), "replicate")
    around = p[..., 1:-1, 2:] + p[..., 1:-1, :-2] + p[..., 2:, 1:-1] + p[..., :-2, 1:-1]
    return x.mul(4).sub(around)
