"""The training loss, over all the steps of chains of many lengths.

It is a pure function of the images, their condition and the noise, so a graph can hold it.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from revgen.core.compiling import compilable
from revgen.core.diffusion import DEFAULT_STEPS, Diffusion, Schedule
from revgen.core.mixture import Mixture
from revgen.core.walk import Index, walk
from revgen.errors import RevgenError
from revgen.images.conditioner import Levels
from revgen.networks.heads import total_variance, wiener_error
from revgen.networks.interface import Condition, Finish, Inputs, Prediction

if TYPE_CHECKING:
    from revgen.images.model import ImageModel

LOW_NOISE_BIAS = 0.2
"""Samples err most in the steps of low and middle noise, so those are drawn more often."""
WEAK_WEIGHT = 0.2
FINISH_SHARE = 0.24
"""The share of a batch, at the lowest noise levels, that trains the mean of the image."""
NULL_SHARE, NULL_SHARE_IF_SAMPLED = 0.15, 0.5
"""The share of labels that is hidden, to train the null class. A model that does not know its
classes' frequencies draws all unlabelled samples from that class."""


class Objective(NamedTuple):
    """What training spends its effort on.

    Attributes:
        most_steps: The longest chain that it covers.
        to_image_share: The share of a batch that trains the step down to the image.
        to_image_weight: That step's weight in the loss.
        emphasis: The other steps weigh their noise level to this power. The likelihood alone is
            dominated by fine texture, and the steps that decide shapes then learn slowly.
        steps: Half of each batch comes from the chain of this length.
        lowest: The lowest noise level, in place of the one that suits samples.
    """

    most_steps: int
    to_image_share: float
    to_image_weight: float
    emphasis: float
    steps: int
    lowest: float | None = None


OBJECTIVES = {
    "samples": Objective(16, 1 / 16, 0.025, emphasis=0.7, steps=DEFAULT_STEPS),
    "likelihood": Objective(32, 1 / 8, 1, emphasis=0, steps=8, lowest=0.005),
}


class Noise(NamedTuple):
    """All that is random in the loss of a batch of N images.

    Attributes:
        steps: Uniform, for each image's step, (3, N, 1, 1, 1).
        labels: Uniform, for which labels are hidden, (N,).
        normal: Standard normal, for the state and the step's u, (2, N, C, H, W).
        dropout: Uniform, for which channels are dropped, (N, channels). None drops none.
    """

    steps: Tensor
    labels: Tensor
    normal: Tensor
    dropout: Tensor | None

    @classmethod
    def draw(cls, like: Tensor, channels: int, generator: torch.Generator | None) -> "Noise":
        """Noise for a batch of this shape, type and device, with dropout on so many channels."""
        n = len(like)
        options: Any = {"generator": generator, "device": like.device, "dtype": like.dtype}
        return cls(
            torch.cat([torch.rand(count, n, 1, 1, 1, **options) for count in (1, 2)]),
            torch.rand(n, **options),
            torch.randn(2, *like.shape, **options),
            torch.rand(n, channels, **options) if channels else None,
        )


def stratified(uniform: Tensor) -> Tensor:
    """N uniform numbers, moved so that there is one in each N-th of (0, 1), in order."""
    n = len(uniform)
    return (torch.arange(n, device=uniform.device).view_as(uniform) + uniform) / n


def steps_of(uniform: Tensor, schedule: Schedule, objective: Objective) -> Diffusion:
    """A step for each of N images, stratified over the noise levels and in their order.

    Half come from the chain of the objective's length, and half from lengths that are log-uniform
    from 2 to the objective's most.
    """
    place, length, coin = uniform.unbind()
    steps = (2 * ((objective.most_steps + 1) / 2) ** length).floor()
    steps = steps.masked_fill(coin < 0.5, objective.steps)
    time = (stratified(place) - objective.to_image_share) / (1 - objective.to_image_share)
    k = (time * time.abs() ** LOW_NOISE_BIAS * steps).floor().clamp(min=-1).minimum(steps - 1)
    return Diffusion(schedule(k / steps).masked_fill(k < 0, 0), schedule((k + 1) / steps))


def image_loss(
    model: "ImageModel", network: nn.Module, x_0: Tensor, condition: Condition, noise: Noise
) -> Tensor:
    """The mean loss of an entry, on one step for each of the images x_0 (N, C, H, W)."""
    basis, objective = model.basis, OBJECTIVES[model.objective]
    n, u = noise.normal.unbind()
    diffusion = steps_of(noise.steps, model.schedule, objective)
    levels = Levels.of(diffusion, x_0)
    x_next = diffusion((x_0 + levels.s * n) * (1 + levels.s**2).rsqrt(), u)
    hidden = noise.labels < (NULL_SHARE if model.frequencies else NULL_SHARE_IF_SAMPLED)
    condition = condition._replace(label=condition.label.masked_fill(hidden, -1))
    inputs = levels.inputs(basis, x_next, condition, model.hints(condition))._replace(
        is_training=True
    )
    if noise.dropout is not None:
        inputs = inputs._replace(dropout=(noise.dropout >= model.dropout) / (1 - model.dropout))
    truth = basis.transform(torch.stack([x_0, inputs.x - u / levels.slope]))
    prediction, truth, finish = _teacher_forced(network, inputs, truth)

    first = int(len(x_0) * objective.to_image_share)
    rows = slice(first, first + math.ceil(len(x_0) * FINISH_SHARE))
    # The noise level of the last state that the network sees, and so of its mean of x_0.
    seen = (levels.s if model.spec.autoregressive else levels.t)[rows]
    weight = (wiener_error(basis.spread, seen) ** -2).masked_fill(levels.s[rows] == 0, 0)
    error = clipped_error if model.space.values.is_bounded else torch.sub
    finish_loss = (weight * error(finish(rows), x_0[rows]) ** 2).sum() / (2 * x_0.numel())
    # About 1 at the second step of four, and level above the noise that hides all shapes.
    emphasis = objective.emphasis if model.guide is not None else 0  # Format 1 keeps its loss.
    weight = ((levels.s / model.schedule.lowest).clamp(1, 20) / 2.2) ** emphasis
    weight = weight.masked_fill(levels.s == 0, objective.to_image_weight)
    return _step_loss(prediction, truth[0], truth[1], levels.tau, weight) + finish_loss


def _teacher_forced(
    network: nn.Module, inputs: Inputs, truth: Tensor
) -> tuple[Prediction, Tensor, Finish]:
    """Run a pass on the true y. `truth` holds the coefficients of x_0 and of y.

    The predictions and the truth come back with all groups joined along the last axis, so that the
    loss is computed once and not once for each group.
    """
    groups: list[list[Tensor]] = []
    expected = inputs.basis.groups()
    disorder = "A network must yield each index of inputs.basis.groups(), in that order."

    def teach(index: Index, p: Prediction) -> Tensor:
        if [index] != expected[len(groups) : len(groups) + 1]:
            raise RevgenError(disorder)
        _check_prediction(p, truth[0][index].shape)
        groups.append([part.flatten(-3) for part in (truth[index], *p) if part is not None])
        return truth[1][index]

    if not hasattr(steps := network(inputs), "send"):
        raise RevgenError("A network's forward must be a generator, which yields its predictions.")
    if not callable(finish := walk(steps, teach)):
        raise RevgenError("A network's forward must return a function from rows to their images.")
    if len(groups) != len(expected):
        raise RevgenError(disorder)
    joined, *parts = [torch.cat(part, -1)[..., None, None, :] for part in zip(*groups, strict=True)]
    return Prediction(*parts), joined, finish


def _check_prediction(p: Prediction, shape: torch.Size) -> None:
    """Broadcasting would take other shapes for something else, and train on that in silence."""
    if not isinstance(p, Prediction):
        raise RevgenError(f"A network must yield revgen.Prediction, not {type(p).__name__}.")
    shapes = [tuple(part.shape) for part in (p.mean, p.log_weight, p.offset, p.variance)]
    if shapes != [tuple(shape), *3 * [(len(p.log_weight), *shape)]]:
        raise RevgenError(
            f"This group's mean must have the shape {tuple(shape)}, and the other three fields of "
            f"its Prediction an axis of components before that. They have the shapes {shapes}."
        )


@compilable
def _step_loss(p: Prediction, x_0: Tensor, y: Tensor, tau: Tensor, weight: Tensor) -> Tensor:
    """The step's negative log likelihood, and the weak mean's error, averaged over coefficients:

        -log p(y) - H(tau xi) + WEAK_WEIGHT (weak mean - x_0)^2 / (variance + tau^2)

    Less the entropy H, which no model can explain, the first part is a divergence.
    """
    to_image = tau == 0
    log_p = _antithetic_log_prob(p, x_0, y, tau)
    entropy = (tau.masked_fill(to_image, 1) * (2 * math.pi * math.e) ** 0.5).log()
    loss = (weight * (-log_p - entropy)).mean()
    if p.weak_mean is None:
        return loss
    variance = total_variance(p.log_weight, p.offset, p.variance).detach() + tau**2
    weak = ((p.weak_mean - x_0) ** 2 / variance).masked_fill(to_image, 0).mean()
    # The weak mean falls further behind as the model improves, so it adds a gradient but no value.
    return loss + WEAK_WEIGHT * (weak - weak.detach())


def _antithetic_log_prob(p: Prediction, x_0: Tensor, y: Tensor, tau: Tensor) -> Tensor:
    """The mean log density of y = x_0 + tau xi and of x_0 - tau xi, which is less noisy."""
    variance = p.variance + tau**2
    if len(variance) > 1:
        law = Mixture(p.log_weight, p.mean + p.offset, variance.sqrt())
        return (law.log_prob(y) + law.log_prob(2 * x_0 - y)) / 2
    squares = (x_0 - p.mean).square() + (y - x_0).square()
    return (squares / variance[0] + (2 * math.pi * variance[0]).log()) / -2


def clipped_error(mean: Tensor, x_0: Tensor) -> Tensor:
    """mean - x_0, except that overshooting a black or white pixel is free: images are clipped."""
    return (mean - x_0).masked_fill((x_0.abs() > 0.99) & (mean * x_0.sign() > 1), 0)
