"""The standard normal law, accurate in the tails, where `torch.special.ndtr` is not."""

import math

import torch
from torch import Tensor

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
LOG_SMALL = math.log(1e-30)
"""Probabilities below this are handled as logarithms: float32 underflows not far beneath."""


def log_pdf(z: Tensor) -> Tensor:
    """log phi(z)."""
    return -0.5 * z.square() - LOG_SQRT_2PI


def quantile_of_log(log_p: Tensor) -> Tensor:
    """Phi^-1(exp(log_p)) for p <= 1/2, also where p itself underflows."""
    z = torch.special.ndtri(log_p.clamp(min=LOG_SMALL).exp())
    if not (log_p < LOG_SMALL).any():
        return z
    # Invert Phi(z) = phi(z)/|z| roughly, then polish by Newton steps on log Phi.
    target = log_p.clamp(min=-torch.finfo(log_p.dtype).max / 16, max=LOG_SMALL)
    tail = -(-2 * target - torch.log(-4 * math.pi * target)).sqrt()
    for _ in range(3):
        mills_ratio = math.sqrt(math.pi / 2) * torch.special.erfcx(-tail / math.sqrt(2))
        tail = tail - (torch.special.log_ndtr(tail) - target) * mills_ratio
    return torch.where(log_p < LOG_SMALL, tail, z)


def quantile_of_sides(lower: Tensor, upper: Tensor) -> Tensor:
    """Phi^-1(v) from the smaller of log v and log(1 - v), which has kept its precision."""
    z = quantile_of_log(torch.where(lower < upper, lower, upper))
    return torch.where(lower < upper, z, -z)


def quantile(v: Tensor) -> Tensor:
    """z = Phi^-1(v), finite on the closed interval [0, 1].

    A generator's exact 0 stands for everything below its first step, so 0 and 1 are read as
    lying half such a step inside the interval.
    """
    v = v.to(torch.promote_types(v.dtype, torch.float32))
    edge = torch.finfo(v.dtype).eps / 4
    upper = (v > 0.5).to(v.dtype)
    sign = 1 - 2 * upper
    nearer = upper.addcmul(sign, v)  # v or 1 - v. `where` would be slow on a CPU.
    return sign * torch.special.ndtri(nearer.masked_fill(nearer == 0, edge))
