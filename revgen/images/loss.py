"""The ladder's training loss, over all the steps of chains of many lengths."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from revgen.core.diffusion import DEFAULT_STEPS, Diffusion, Schedule
from revgen.core.mixture import Mixture
from revgen.core.walk import Index, walk
from revgen.images.conditioner import LadderConditioner, Prediction, Top
from revgen.networks import haar
from revgen.networks.ladder import Ladder, wiener_error

LOW_NOISE_BIAS = 0.2
"""Samples err most in the steps of low and middle noise, so those are drawn more often."""
WEAK_WEIGHT = 0.2
FINISH_SHARE = 0.24
"""The share of a batch, at the lowest noise levels, that trains the mean of the image."""
NULL_SHARE = 0.5
"""The share of labels that is hidden, to train the null class, which sampling uses by default."""


class Objective(NamedTuple):
    """What training spends its effort on.

    Attributes:
        most_steps: The longest chain that it covers.
        to_image_share: The share of a batch that trains the step down to the image.
        to_image_weight: That step's weight in the loss. The others have 1.
        lowest: The lowest noise level, in place of the one that suits samples.
    """

    most_steps: int
    to_image_share: float
    to_image_weight: float
    lowest: float | None = None


OBJECTIVES = {
    "samples": Objective(16, 1 / 16, 0.025),
    "likelihood": Objective(32, 1 / 8, 1, lowest=0.005),
}


def stratified(n: int, generator: torch.Generator) -> Tensor:
    """n uniform numbers, one in each n-th of (0, 1), in order."""
    jitter = torch.rand(n, generator=generator, device=generator.device)
    return (torch.arange(n, device=generator.device) + jitter) / n


def draw_steps(
    n: int, schedule: Schedule, objective: Objective, generator: torch.Generator
) -> Diffusion:
    """A step for each of n images, stratified over the noise levels and in their order.

    Half come from the chain of the default length, and half from lengths that are log-uniform
    from 2 to the objective's most.
    """
    place = stratified(n, generator).view(n, 1, 1, 1)
    length, coin = torch.rand(2, *place.shape, generator=generator, device=place.device)
    steps = (2 * ((objective.most_steps + 1) / 2) ** length).floor()
    steps = steps.masked_fill(coin < 0.5, DEFAULT_STEPS)
    time = (place - objective.to_image_share) / (1 - objective.to_image_share)
    k = (time * time.abs() ** LOW_NOISE_BIAS * steps).floor().clamp(min=-1).minimum(steps - 1)
    return Diffusion(schedule(k / steps).masked_fill(k < 0, 0), schedule((k + 1) / steps))


def ladder_loss(
    ladder: Ladder,
    schedule: Schedule,
    objective: Objective,
    x_0: Tensor,
    generator: torch.Generator,
    labels: Tensor | None,
) -> Tensor:
    """The mean loss of an entry, on a random step for each of the images x_0 (N, C, H, W)."""
    diffusion = draw_steps(len(x_0), schedule, objective, generator)
    if labels is not None:
        hidden = torch.rand(len(x_0), generator=generator, device=x_0.device) < NULL_SHARE
        labels = labels.masked_fill(hidden, -1)
    step = LadderConditioner(ladder, diffusion, label=-1 if labels is None else labels)
    n, u = torch.randn(2, *x_0.shape, generator=generator, device=x_0.device, dtype=x_0.dtype)
    x_next = diffusion((x_0 + step.s * n) * (1 + step.s**2).rsqrt(), u)
    prediction, truth, top = _predict(step, x_next, torch.stack([x_0 - ladder.centre, u]))

    first = int(len(x_0) * objective.to_image_share)
    rows = slice(first, first + math.ceil(len(x_0) * FINISH_SHARE))
    loss = _step_loss(step, objective.to_image_weight, prediction, *truth).mean()
    return loss + _finish_loss(step, top, x_0, rows).sum() / x_0.numel()


def _predict(
    step: LadderConditioner, x_next: Tensor, pair: Tensor
) -> tuple[Prediction, Tensor, Top]:
    """Climb on the true u of a pair (x_0, u). All groups are laid in one row, as is the pair."""
    truth, groups = haar.transform(pair), []

    def teach(index: Index, p: Prediction) -> Tensor:
        parts = (getattr(p, field.name) for field in dataclasses.fields(p))
        groups.append([part.flatten(-3) for part in (*parts, truth[index])])
        return truth[1][index]

    top = walk(step.climb(x_next), teach)
    *parts, pair = (torch.cat(part, -1)[..., None, None, :] for part in zip(*groups, strict=True))
    return Prediction(*parts), pair, top


def _step_loss(
    step: LadderConditioner, to_image_weight: float, p: Prediction, x_0: Tensor, u: Tensor
) -> Tensor:
    """The step's negative log likelihood, and the weak head's error, for each coefficient:

        -log p(y) - H(tau xi) + WEAK_WEIGHT (weak mean - x_0)^2 / (variance + tau^2)

    Less the entropy H, which no model can explain, the first part is a divergence.
    """
    (log_weight, offset, variance), tau, to_image = p.components, step.tau, step.s == 0
    law = Mixture(log_weight, p.mean + offset, (variance + tau**2).sqrt())
    y = p.noisy - u / step.slope
    log_p = (law.log_prob(y) + law.log_prob(2 * x_0 - y)) / 2  # at xi and at its antithetic -xi
    entropy = (tau.masked_fill(to_image, 1) * (2 * math.pi * math.e) ** 0.5).log()
    weak = ((p.weak_mean - x_0) ** 2 / (p.variance().detach() + tau**2)).masked_fill(to_image, 0)
    loss = torch.where(to_image, to_image_weight, 1) * (-log_p - entropy)
    # The weak head falls further behind as the model improves, so it adds a gradient but no value.
    return loss + WEAK_WEIGHT * (weak - weak.detach())


def _finish_loss(step: LadderConditioner, top: Top, x_0: Tensor, rows: slice) -> Tensor:
    """Half the squared error of the mean that sampling ends on, in Wiener errors, for some rows."""
    (h, estimate), t = top, step.known_noise[rows]
    weight = (wiener_error(step.ladder.spread, t) ** -2).masked_fill(step.s[rows] == 0, 0)
    mean = step.ladder.finish(h[rows], estimate[rows], t)
    return weight * clipped_error(mean, x_0[rows]) ** 2 / 2


def clipped_error(mean: Tensor, x_0: Tensor) -> Tensor:
    """mean - x_0, except that overshooting a black or white pixel is free: images are clipped."""
    return (mean - x_0).masked_fill((x_0.abs() > 0.99) & (mean * x_0.sign() > 1), 0)
