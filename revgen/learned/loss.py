"""The ladder's training loss, over all the steps of chains of many lengths."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from revgen.core.diffusion import Diffusion, Schedule
from revgen.core.mixture import Mixture
from revgen.core.walk import Index, walk
from revgen.learned import haar
from revgen.learned.conditioner import LadderConditioner, Prediction
from revgen.learned.ladder import Ladder, wiener_error

DEFAULT_STEPS = 4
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
    """The mean loss of an entry, on a random step for each of the images x_0 (N, C, H, W).

    It is the negative log likelihood of the step, with squared errors for the weak mean and for
    the mean of the image that sampling ends on.
    """
    diffusion = draw_steps(len(x_0), schedule, objective, generator)
    if labels is not None:
        hidden = torch.rand(len(x_0), generator=generator, device=x_0.device) < NULL_SHARE
        labels = labels.masked_fill(hidden, -1)
    step = LadderConditioner(ladder, diffusion, label=-1 if labels is None else labels)
    s, tau, to_image = step.s, step.tau, step.s == 0
    n, u = torch.randn(2, *x_0.shape, generator=generator, device=x_0.device, dtype=x_0.dtype)
    x_next = diffusion((x_0 + s * n) * (1 + s**2).rsqrt(), u)
    truth = haar.transform(torch.stack([x_0 - ladder.centre, u]))
    groups = []

    def teach(index: Index, p: Prediction) -> Tensor:
        parts = (getattr(p, field.name) for field in dataclasses.fields(p))
        groups.append([part.flatten(-3) for part in (*parts, truth[index])])
        return truth[1][index]

    mean_of_x_0 = walk(step.climb(x_next), teach)
    *parts, (x, u) = (torch.cat(part, -1)[..., None, None, :] for part in zip(*groups, strict=True))
    p = Prediction(*parts)
    log_weight, offset, variance = p.components

    # The density of y = x_0 + tau xi, at the xi that was drawn and at its mirror image.
    law = Mixture(log_weight, p.mean + offset, (variance + tau**2).sqrt())
    y = p.noisy - u / step.slope
    likelihood = (law.log_prob(y) + law.log_prob(2 * x - y)) / 2
    # Less the entropy of tau xi, which no model can explain, the loss is a divergence.
    divergence = -likelihood - (tau.masked_fill(to_image, 1) * (2 * math.pi * math.e) ** 0.5).log()
    weak = ((p.weak_mean - x) ** 2 / (p.variance().detach() + tau**2)).masked_fill(to_image, 0)
    loss = torch.where(to_image, objective.to_image_weight, 1) * divergence
    # The weak head falls further behind as the model improves, so it adds a gradient but no value.
    loss = loss + WEAK_WEIGHT * (weak - weak.detach())

    first = int(len(x_0) * objective.to_image_share)
    rows = slice(first, first + math.ceil(len(x_0) * FINISH_SHARE))
    weight = (wiener_error(ladder.spread, step.seen_level[rows]) ** -2).masked_fill(
        to_image[rows], 0
    )
    finish = weight * clipped_error(mean_of_x_0(rows), x_0[rows]) ** 2 / 2
    return loss.mean() + finish.sum() / x_0.numel()


def clipped_error(mean: Tensor, x_0: Tensor) -> Tensor:
    """mean - x_0, except that overshooting a black or white pixel is free: images are clipped."""
    return (mean - x_0).masked_fill((x_0.abs() > 0.99) & (mean * x_0.sign() > 1), 0)
