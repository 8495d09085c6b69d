"""The ladder's training loss, over all the steps of chains of many lengths."""

import math

import torch
from torch import Tensor

from revgen.core.diffusion import Diffusion, Schedule
from revgen.core.walk import Index, walk
from revgen.learned import haar
from revgen.learned.ladder import Ladder, LadderStep, Prediction, wiener_error

DEFAULT_STEPS = 4
MOST_TRAINED_STEPS = 16
TO_IMAGE_SHARE = 1 / 16
"""The share of a batch that trains the step down to the image."""
TO_IMAGE_WEIGHT = 0.05
WEAK_WEIGHT = 0.25
NULL_SHARE = 0.5
"""The share of labels that is hidden, to train the null class, which sampling uses by default."""


def draw_steps(n: int, schedule: Schedule, generator: torch.Generator) -> Diffusion:
    """A step for each of n images, stratified over the noise levels.

    Half come from the chain of the default length, and half from lengths that are log-uniform
    from 2 to MOST_TRAINED_STEPS.
    """
    place, length, coin = torch.rand(3, n, 1, 1, 1, generator=generator, device=generator.device)
    place = (torch.arange(n, device=place.device).view_as(place) + place) / n
    steps = (2 * ((MOST_TRAINED_STEPS + 1) / 2) ** length).floor()
    steps = steps.masked_fill(coin < 0.5, DEFAULT_STEPS)
    k = (
        ((place - TO_IMAGE_SHARE) / (1 - TO_IMAGE_SHARE) * steps)
        .floor()
        .clamp(min=-1)
        .minimum(steps - 1)
    )
    return Diffusion(schedule(k / steps).masked_fill(k < 0, 0), schedule((k + 1) / steps))


def ladder_loss(
    ladder: Ladder,
    schedule: Schedule,
    x_0: Tensor,
    generator: torch.Generator,
    labels: Tensor | None,
) -> Tensor:
    """The mean loss of an entry, on a random step for each of the images x_0 (N, C, H, W).

    Squared error trains the means, and likelihood the shape of each mixture about its mean. Both
    are weighted by noise level as in EDM, since plain likelihood spends nearly all its effort on
    the finest step. The step down to the image has plain likelihood, with a small weight.
    """
    diffusion = draw_steps(len(x_0), schedule, generator)
    if labels is not None:
        hidden = torch.rand(len(x_0), generator=generator, device=x_0.device) < NULL_SHARE
        labels = labels.masked_fill(hidden, -1)
    step = LadderStep(ladder, diffusion, label=-1 if labels is None else labels)
    s, t = diffusion.s, diffusion.t
    n, u = torch.randn(2, *x_0.shape, generator=generator, device=x_0.device, dtype=x_0.dtype)
    x_next = diffusion((x_0 + s * n) * (1 + s**2).rsqrt(), u)
    truth = haar.transform(torch.stack([x_0 - ladder.centre, u]))
    groups = []

    def teach(index: Index, prediction: Prediction) -> Tensor:
        groups.append([part.flatten(-3) for part in (*prediction, truth[index])])
        return truth[1][index]

    mean_of_x_0 = walk(step.climb(x_next, lambda _, prediction: prediction), teach)
    # Sampling reads that mean at the lowest level only, and the batch is in order of level.
    lowest = slice(int(len(x_0) * TO_IMAGE_SHARE), math.ceil(len(x_0) * 0.3))
    *parts, (x, u) = (torch.cat(part, -1)[..., None, None, :] for part in zip(*groups, strict=True))
    p, to_image = Prediction(*parts), s == 0

    # The density of y = x_0 + tau xi, at the xi that was drawn and at its mirror image.
    tau_xi, variance = p.noisy - u / step.slope - x, p.variance + step.tau**2
    error = x - torch.where(to_image, p.mean, p.mean.detach()) - p.offset
    peak, precision = p.log_weight - variance.log() / 2, 0.5 / variance
    likelihood = sum((peak - (error + e) ** 2 * precision).logsumexp(0) for e in (tau_xi, -tau_xi))

    def weight(level: Tensor) -> Tensor:
        return (wiener_error(ladder.spread, level) ** -2).masked_fill(to_image, 0)

    step_weight = weight((s * t.clamp(max=2 * schedule.knee)).sqrt())
    return (
        step_weight * ((p.mean - x) ** 2 + WEAK_WEIGHT * (p.weak_mean - x) ** 2)
        - (step_weight * step.tau**2 + to_image * TO_IMAGE_WEIGHT / 2) * likelihood
    ).mean() + (weight(s)[lowest] * (mean_of_x_0(lowest) - x_0[lowest]) ** 2).sum() / x_0.numel()
