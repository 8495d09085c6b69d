"""Numerical experiments on the questions that the paper's conclusion leaves open."""

import torch
from torch import Tensor

from revgen.systems.exact.linear import score_from_moments
from revgen.systems.exact.reversal import exact_reversal
from revgen.systems.examples import section8
from revgen.systems.forward import LinearSystem
from revgen.systems.laws import gaussian_mixture


def noise_at_one_state(u: Tensor) -> Tensor:
    """Return v as a function of u at x = 0, for x ~ N(0, 1), x_next = x + u and bimodal noise.

    It is not monotone, so (x, v) does not determine x_next, and this reversal cannot be reversed.
    """
    system = LinearSystem(1, 1, gaussian_mixture([0.5, 0.5], [-2, 2], [0.25, 0.25]))
    step = exact_reversal([system], gaussian_mixture([1], [0], [1]))[0]
    return torch.special.ndtr(step.encode(u, u))


def forgetting(steps: int = 30, eps: float = 0.2) -> Tensor:
    """Return the gap after each step between two reverse paths of (1) that share their noise v."""
    chain = exact_reversal([LinearSystem.diffusion(eps)] * steps, gaussian_mixture([1], [0], [1]))
    x, gaps = torch.tensor([[0.0], [1.0]], dtype=torch.float64), []
    for step in reversed(chain.steps):
        x = step(x, torch.tensor([0.3], dtype=torch.float64))
        gaps.append(x[1, 0] - x[0, 0])
    return torch.stack(gaps)


def distance_to_reverse_sde(dt: float) -> tuple[float, float]:
    """Return how far the exact z and x are from the reverse SDE's, for dx = -x/2 dt + dW."""
    system = LinearSystem(1 - dt / 2, dt**0.5)
    step = exact_reversal([system], section8().initial)[0]
    x_next, u = (
        torch.cartesian_prod(torch.linspace(-1, 5, 25), torch.linspace(-2, 2, 9))
        .double()
        .split(1, 1)
    )
    score, _ = score_from_moments(system, *step.conditioner.moments(x_next))
    z, x = step.encode(x_next, u), system.undo(x_next, u)
    euler = x_next - (-x_next / 2 - score) * dt - dt**0.5 * z
    return float((z - u - dt**0.5 * score).abs().max()), float((x - euler).abs().max())
