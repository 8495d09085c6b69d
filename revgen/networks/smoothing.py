"""The smoothest image that has some given pixels: a spline in tension, which fades to zero.

It minimises |L x|^2 + TENSION x.L x + FADE |x|^2, where L is the Laplacian. That is the mean of a
Gaussian field whose spectrum falls much as that of photographs does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TENSION, FADE = 0.4, 0.01
ITERATIONS = (16, 8, 4)
"""Of conjugate gradients on the finest grids. They are fixed, so that a graph can hold them."""


def halved(x: Tensor) -> Tensor:
    """The means of 2 by 2 blocks."""
    return F.avg_pool2d(x, 2, ceil_mode=True)


def interpolated(x: Tensor, is_known: Tensor) -> Tensor:
    """Images (N, C, H, W) with their other pixels filled in, from coarse grids to fine ones."""
    sums = [torch.cat([x.where(is_known, 0), is_known.to(x)], 1)]
    while max(sums[-1].shape[2:]) > 2:
        sums.append(halved(sums[-1]))
    filled = torch.zeros_like(sums[-1][:, :-1])
    for level, both in reversed(list(enumerate(sums))):
        total, count = both[:, :-1], both[:, -1:]
        coarse = F.interpolate(filled, both.shape[2:], mode="bilinear").to(x)
        filled = torch.where(count > 0.3, total / count.clamp(min=0.3), coarse)
        if level < len(ITERATIONS):
            filled = _relaxed(filled, (count <= 0.3).to(x), level)
    return filled


def _relaxed(x: Tensor, is_free: Tensor, level: int) -> Tensor:
    cell_area = 4**level

    def force(v: Tensor) -> Tensor:
        bend = _laplacian(v)
        total = _laplacian(bend).add(bend, alpha=TENSION * cell_area)
        return total.add(v, alpha=FADE * cell_area**2) * is_free

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((2, 3), True) + 1e-12

    direction = residual = -force(x)
    size = dot(residual, residual)
    for _ in range(ITERATIONS[level]):
        pushed = force(direction)
        step = size / dot(direction, pushed)
        x, residual = x.addcmul(step, direction), residual.addcmul(step, pushed, value=-1)
        size, before = dot(residual, residual), size
        direction = residual.addcmul(size / before, direction)
    return x


def _laplacian(x: Tensor) -> Tensor:
    p = F.pad(x, (1, 1, 1, 1), "replicate")
    around = p[..., 1:-1, 2:] + p[..., 1:-1, :-2] + p[..., 2:, 1:-1] + p[..., :-2, 1:-1]
    return x.mul(4).sub(around)
