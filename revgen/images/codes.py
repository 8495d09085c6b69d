"""Runs images forward through the diffusion, to compute their latent codes and likelihood.

The code z of an image is the standard normal noise from which the exact chain would generate it.
Its shape is (blocks, C, H, W): one block for the starting state, then one for each reverse step in
the order of sampling.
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
"""The candidates that `best_scales` chooses from."""


class Trace(NamedTuple):
    """The result of running a batch of images forward under the exact chain.

    Attributes:
        z: Their codes, (N, blocks, C, H, W), as Haar coefficients.
        x_next: The state that each block is conditioned on, after `Basis.rotated`. It is zero for
            the first block, which has no such state.
        bits: Each block's term in the bound on the bits per dimension, (N, blocks).
    """

    z: Tensor
    x_next: Tensor
    bits: Tensor


def draw_path(
    centres: Tensor, bins: Tensor | float, steps: int, seed: int, first: int
) -> tuple[Tensor, Tensor]:
    """Draw the random parts of a forward path for each of the images `centres`, (N, C, H, W).

    Returns:
        x_0, dequantised uniformly over bins of width `bins`, and the noise u, (steps, N, C, H, W).
    """
    streams = noise.streams("encode", first, len(centres))
    v = noise.uniform(seed, streams, (1 + steps, *centres.shape[1:]), centres.device)
    v = v.to(centres).transpose(0, 1)
    return centres + bins * (v[0] - 0.5), normal.quantile(v[1:])


def trace(chain: Chain[Any], x_0: Tensor, u: Tensor, scale: Tensor) -> Trace:
    """Run x_0 (N, C, H, W) forward with the noise u (steps, N, C, H, W), and score the path.

    The variational bound is log q(path | x_0) - log p(path). Each step's term is the log ratio of
    q(x | x_next, x_0) to p(x | x_next), so the expectation of every term but the last is a KL
    divergence. `scale` is the size of one unit of x_0 in the data's units. It makes the result a
    bound on the probability of integer pixels, or on the density of floats in their own units.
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
        blocks.append((z, step.conditioner.basis.rotated(x), nats))
        log_q = log_q_next
    z, log_p = chain.start.teacher_force(None, x, Mixture.encode, Mixture.log_prob)
    blocks.append((z, torch.zeros_like(x), log_q - log_p))
    z, x_next, nats = (torch.stack(part[::-1], 1) for part in zip(*blocks, strict=True))
    return Trace(z, x_next, nats.mean((2, 3, 4)) / math.log(2))


def best_scales(step: ReverseStep[Any], x_0: Tensor, u: Tensor) -> Tensor:
    """Find the factor on each group's scales that makes the step best calibrated on (x_0, u).

    For uniform v the mean of |2v - 1| is 1/2, so the factor that comes closest to that is chosen.
    The result has a factor for each Haar coefficient, (C, H, W).
    """

    def best(law: Mixture, values: Tensor) -> Tensor:
        weight, e = law.log_weight.exp(), (values - law.mean) / (law.scale * 2**0.5)
        spreads = [(weight * (e / t).erf()).sum(0).abs().mean() for t in SCALE_FACTORS]  # |2v - 1|
        return values.new_tensor(SCALE_FACTORS)[(torch.stack(spreads) - 0.5).abs().argmin()]

    return step.conditioner.teacher_force(step.system(x_0, u), u, best)[0][0].clone()
