"""The bounds of each state of a path, such as 0 for a positive one, found by running f forward."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from revgen.errors import RevgenError
from revgen.systems.forward import VectorSystem
from revgen.systems.laws import VectorLaw, bulk
from revgen.systems.simulation import Paths, as_samples, seeded

LOG_FAR = 60
"""An infinite end is tried at random distances of up to exp(LOG_FAR) spreads."""


def state_bounds(systems: Sequence[VectorSystem], initial: Any, paths: Paths) -> list[Tensor]:
    """The lower and the upper end of each entry, (2, n), for x_0 to x_K.

    An end is infinite unless it is known. Samples of x_0 are taken to keep a sign that all share.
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
    """An extreme of f is a bound if several tries reach it: at a corner, or where f levels off."""
    try:
        tried = system.f(_toward_ends(x, bounds), _toward_ends(u, system.noise.bounds))
    except RevgenError:  # f need not be defined so far out.
        return _unbounded(x)
    outward = x.new_tensor([[-1], [1]])
    reached = outward[..., None] * torch.cat([tried, system.f(x, u)])
    first, _, third = reached.where(~reached.isnan(), -math.inf).topk(3, 1).values.unbind(1)
    return (outward * first).where(first - third <= 1e-15 * third.abs(), _unbounded(x))


def _toward_ends(x: Tensor, bounds: Tensor) -> Tensor:
    """The rows x, with two entries in three moved to one end of their range."""
    far = bulk(x)[1] * (LOG_FAR * torch.rand_like(x)).exp()
    ends = bounds[:, None].where(bounds[:, None].isfinite(), torch.stack([x - far, x + far]))
    return torch.cat([ends, x[None]]).gather(0, torch.randint(3, (1, *x.shape)))[0]


def _unbounded(x: Tensor) -> Tensor:
    return x.new_tensor([[-math.inf], [math.inf]]).expand(2, x.shape[1])
