"""Example systems and initial distributions."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions as D

from revgen.core.diffusion import Diffusion
from revgen.systems.forward import LinearSystem, NonlinearSystem
from revgen.systems.laws import gaussian_mixture
from revgen.systems.simulation import seeded


class Example(NamedTuple):
    """The first two arguments of `exact_reversal` and `learn_reversal`."""

    systems: list[Any]
    initial: Any


def section8(a: float = 0.8, mu: float = 3.0, sigma: float = 0.6) -> Example:
    """The example of the paper's Section VIII: x_next = a x + u, from the two modes of (53)."""
    initial = gaussian_mixture([0.5, 0.5], [0, mu / a], [(sigma / a) ** 2] * 2)
    return Example([LinearSystem(a, 1)], initial)


def nonlinear() -> Example:
    """Three scalar steps whose logistic noise is not additive."""

    def f(x: Tensor, u: Tensor) -> Tensor:
        return 0.9 * x + 0.4 * x.sin() + 0.7 * u + 0.2 * x.tanh() * u.tanh()

    uniform = D.Uniform(*torch.tensor([0.0, 1.0], dtype=torch.float64))
    logistic = D.TransformedDistribution(
        uniform, [D.SigmoidTransform().inv, D.AffineTransform(0, 0.6)]
    )
    initial = gaussian_mixture([0.4, 0.6], [-1.5, 1], [0.36, 0.64])
    return Example([NonlinearSystem(f, logistic)] * 3, initial)


def ring(steps: int = 2) -> Example:
    """The diffusion (1), starting from six well separated modes in the plane."""
    angles = torch.arange(6, dtype=torch.float64) * math.pi / 3
    means = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    initial = gaussian_mixture([1] * 6, means, 0.15**2 * torch.eye(2).expand(6, 2, 2))
    return Example(diffusion(steps), initial)


def moons() -> Example:
    """The diffusion (1), starting from the two-moons data, which is given only as samples."""
    with seeded(0):
        angle, side = math.pi * torch.rand(100_000), 2 * torch.randint(2, (100_000, 1)) - 1
        arcs = side * torch.stack([angle.cos() - 0.5, angle.sin() - 0.25], 1)
        return Example(diffusion(2), 1.5 * arcs + 0.08 * torch.randn_like(arcs))


def diffusion(steps: int) -> list[LinearSystem]:
    """Make steps of (1) in the plane up to the noise level t = 10, even in log(0.2 + t)."""
    noise_levels = [0.2 * (51 ** (k / steps) - 1) for k in range(steps + 1)]
    return [
        LinearSystem.diffusion(Diffusion(*ends).eps, 2) for ends in itertools.pairwise(noise_levels)
    ]


EXAMPLES: dict[str, Callable[[], Example]] = {
    "section8": section8,
    "nonlinear": nonlinear,
    "moons": moons,
}
