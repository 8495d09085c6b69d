"""Finding the bounds of each state, such as 0 for a positive one, by trying extreme inputs to f."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from revgen.errors import RevgenError
from revgen.systems.forward import VectorSystem
from revgen.systems.laws import VectorLaw, median_and_spread
from revgen.systems.simulation import Paths, as_samples, seeded

LOG_FAR = 60
"""Where an input has no bound, it is tried at random distances of up to exp(LOG_FAR) spreads."""


def state_bounds(systems: Sequence[VectorSystem], initial: Any, paths: Paths) -> list[Tensor]:
    """Return the lower and upper bound of each entry, (2, n), for each state from x_0 to x_K.

    An unknown bound is infinite. If x_0 is given as samples, an entry that has the same sign in all
    of them is assumed to be bounded by 0.
    """
    if isinstance(initial, Distribution):
        bounds = [VectorLaw("initial", initial).bounds]
    else:
        x = as_samples(initial).double()
        one_sign = torch.stack([(x > 0).all(0), (x < 0).all(0)])
        bounds = [_unbounded(x).masked_fill(one_sign, 0)]
    with seeded(0), torch.no_grad():
        for system, x, u in zip(systems, paths.x, paths.u, strict=False):
            bounds.append(_next_bounds(system, bounds[-1], x.double(), u.double()))
    return bounds


def _next_bounds(system: VectorSystem, bounds: Tensor, x: Tensor, u: Tensor) -> Tensor:
    """Accept an extreme of f as a bound if several inputs reach it, as at a corner or a plateau."""
    try:
        tried = system.f(_toward_ends(x, bounds), _toward_ends(u, system.noise.bounds))
    except RevgenError:  # f need not be defined so far out.
        return _unbounded(x)
    outward = x.new_tensor([[-1], [1]])
    reached = outward[..., None] * torch.cat([tried, system.f(x, u)])
    first, _, third = reached.where(~reached.isnan(), -math.inf).topk(3, 1).values.unbind(1)
    return (outward * first).where(first - third <= 1e-15 * third.abs(), _unbounded(x))


def _toward_ends(x: Tensor, bounds: Tensor) -> Tensor:
    """Move each entry to its lower bound or its upper bound, or leave it, with equal chances."""
    far = median_and_spread(x)[1] * (LOG_FAR * torch.rand_like(x)).exp()
    ends = bounds[:, None].where(bounds[:, None].isfinite(), torch.stack([x - far, x + far]))
    return torch.cat([ends, x[None]]).gather(0, torch.randint(3, (1, *x.shape)))[0]


def _unbounded(x: Tensor) -> Tensor:
    return x.new_tensor([[-math.inf], [math.inf]]).expand(2, x.shape[1])
