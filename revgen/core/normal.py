"""The standard normal distribution, kept accurate in the tails, unlike `torch.special.ndtr`."""

import math

import torch
from torch import Tensor

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
LOG_SMALL = math.log(1e-30)
"""Smaller probabilities are handled in log space, because they are close to float32's underflow."""


def log_pdf(z: Tensor) -> Tensor:
    """Return the standard normal log density."""
    return -0.5 * z.square() - LOG_SQRT_2PI


def quantile_of_log(log_p: Tensor) -> Tensor:
    """Return Phi^-1(exp(log_p)) for p <= 1/2, even if p itself would underflow."""
    z = torch.special.ndtri(log_p.clamp(min=LOG_SMALL).exp())
    if not (log_p < LOG_SMALL).any():
        return z
    # Start from the tail approximation Phi(z) ~ phi(z)/|z|, then take Newton steps on log Phi.
    target = log_p.clamp(min=-torch.finfo(log_p.dtype).max / 16, max=LOG_SMALL)
    tail = -(-2 * target - torch.log(-4 * math.pi * target)).sqrt()
    for _ in range(3):
        mills_ratio = math.sqrt(math.pi / 2) * torch.special.erfcx(-tail / math.sqrt(2))
        tail = tail - (torch.special.log_ndtr(tail) - target) * mills_ratio
    return torch.where(log_p < LOG_SMALL, tail, z)


def quantile_of_sides(lower: Tensor, upper: Tensor) -> Tensor:
    """Return Phi^-1(v), given log v and log(1 - v). The smaller is used, as it is more precise."""
    z = quantile_of_log(torch.where(lower < upper, lower, upper))
    return torch.where(lower < upper, z, -z)


def quantile(v: Tensor) -> Tensor:
    """Return z = Phi^-1(v), which is finite on the whole closed interval [0, 1].

    `torch.rand` can return exactly 0, which stands for any value below its resolution. So 0 and 1
    are moved into the interval by half of that resolution.
    """
    v = v.to(torch.promote_types(v.dtype, torch.float32))
    edge = torch.finfo(v.dtype).eps / 4
    upper = (v > 0.5).to(v.dtype)
    sign = 1 - 2 * upper
    nearer = upper.addcmul(sign, v)  # v or 1 - v. `where` would be slow on a CPU.
    return sign * torch.special.ndtri(nearer.masked_fill(nearer == 0, edge))
