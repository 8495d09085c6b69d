"""Forward paths of images: their codes z, and their likelihood.

A code is (blocks, C, H, W): the first state's z, then each step's from the noisiest down.
"""

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from revgen.core import noise, normal
from revgen.core.chain import Chain, ReverseStep
from revgen.core.diffusion import Diffusion
from revgen.core.mixture import Mixture

SCALE_FACTORS = [1.04**power for power in range(-10, 6)]


class Trace(NamedTuple):
    """A batch of paths under the exact chain.

    Attributes:
        z: Their codes, (N, blocks, C, H, W), as Haar coefficients.
        x_next: The state that each block is conditioned on, on `Basis.turned` axes. The first is 0.
        bits: Each block's share of the bound on the bits per dimension, (N, blocks).
    """

    z: Tensor
    x_next: Tensor
    bits: Tensor


def draw_path(
    centres: Tensor, bins: Tensor | float, steps: int, seed: int, first: int
) -> tuple[Tensor, Tensor]:
    """x_0 anywhere in bins of this width around centres (N, C, H, W), and the u of each step."""
    streams = noise.streams("encode", first, len(centres))
    v = noise.uniform(seed, streams, (1 + steps, *centres.shape[1:]), centres.device)
    v = v.to(centres).transpose(0, 1)
    return centres + bins * (v[0] - 0.5), normal.quantile(v[1:])


def trace(chain: Chain[Any], x_0: Tensor, u: Tensor, scale: Tensor) -> Trace:
    """Follow x_0 (N, C, H, W) forward with the noise u (steps, N, C, H, W).

    The bound is log q(path | x_0) - log p(path). A step's share is the log ratio of
    q(x | x_next, x_0) to p(x | x_next), so all but the last are divergences on average. `scale` is
    the data's units in one of x_0, so that the bound is per unit of the data, or per integer.
    """
    x, blocks = x_0, []
    log_q = scale.log().to(x_0).expand_as(x_0)  # x_0 is uniform over its pixel's bin.
    for step, u_k in zip(chain, u, strict=True):
        system = cast(Diffusion, step.system)
        x, spread = system(x, u_k), system.t / math.hypot(1, system.t)
        z, log_p = step.conditioner.teacher_force(x, u_k, Mixture.encode, Mixture.log_prob)
        gap = (x - x_0 / math.hypot(1, system.t)) / spread
        log_q_next = normal.log_pdf(gap) - math.log(spread)
        nats = log_q + normal.log_pdf(u_k) - log_q_next - log_p - math.log(system.decay)
        blocks.append((z, step.conditioner.basis.turned(x), nats))
        log_q = log_q_next
    z, log_p = chain.start.teacher_force(None, x, Mixture.encode, Mixture.log_prob)
    blocks.append((z, torch.zeros_like(x), log_q - log_p))
    z, x_next, nats = (torch.stack(part[::-1], 1) for part in zip(*blocks, strict=True))
    return Trace(z, x_next, nats.mean((2, 3, 4)) / math.log(2))


def best_scales(step: ReverseStep[Any], x_0: Tensor, u: Tensor) -> Tensor:
    """The factor on each group's scales that spreads v as a uniform law is spread."""

    def best(law: Mixture, values: Tensor) -> Tensor:
        weight, e = law.log_weight.exp(), (values - law.mean) / (law.scale * 2**0.5)
        spreads = [(weight * (e / t).erf()).sum(0).abs().mean() for t in SCALE_FACTORS]  # of 2v - 1
        return values.new_tensor(SCALE_FACTORS)[(torch.stack(spreads) - 0.5).abs().argmin()]

    return step.conditioner.teacher_force(step.system(x_0, u), u, best)[0][0].clone()
