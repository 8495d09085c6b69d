"""The training loss: the likelihood of one random reverse step for each image of a batch.

The steps are drawn from chains of many lengths, so that one model serves any number of steps.
`loss_inputs` draws all the randomness. `image_loss` is then a pure function, which can be compiled
or recorded as a CUDA graph.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from revgen.core.compiling import compilable
from revgen.core.diffusion import DEFAULT_STEPS, Diffusion, Schedule
from revgen.core.mixture import Mixture
from revgen.core.walk import Index, walk
from revgen.errors import RevgenError
from revgen.images import masks
from revgen.images.conditioner import StepConstants
from revgen.images.conditions import paired
from revgen.networks.heads import total_variance, wiener_error
from revgen.networks.interface import Condition, FinalMean, Inputs, Prediction

if TYPE_CHECKING:
    from revgen.images.model import ImageModel

LOW_NOISE_BIAS = 0.2
"""Steps at low and middle noise are drawn more often, since they cause most errors in samples."""
WEAK_WEIGHT = 0.2
"""The weight of the loss on `Prediction.weak_mean`, which only format 1 models have."""
FINAL_MEAN_SHARE = 0.24
"""The fraction of a batch, at the lowest noise levels, that also trains the final mean."""
NULL_SHARE, NULL_SHARE_IF_SAMPLED = 0.15, 0.5
"""The label dropout rate, which trains the null class.

The second rate is for a model that does not know the frequencies of its classes, because it draws
all its unlabelled samples from the null class.
"""


class Objective(NamedTuple):
    """How training divides its effort among the steps.

    Attributes:
        most_steps: The length of the longest chain that is trained.
        to_image_share: The fraction of a batch that trains the step down to the image, with s = 0.
        to_image_weight: That step's weight in the loss.
        emphasis: The other steps are weighted by their noise level to this power. The unweighted
            likelihood is dominated by fine texture, so the steps that decide shapes learn slowly.
        lowest: The schedule's lowest noise level. By default it is inferred from the data.
    """

    most_steps: int
    to_image_share: float
    to_image_weight: float
    emphasis: float
    lowest: float | None = None


OBJECTIVES = {
    "samples": Objective(16, 1 / 16, 0.025, emphasis=0.7),
    "likelihood": Objective(32, 1 / 8, 1, emphasis=0, lowest=0.005),
}


class Noise(NamedTuple):
    """All the random numbers that the loss of a batch of N images uses.

    Attributes:
        step_choice: Uniform numbers that choose each image's step, (3, N, 1, 1, 1).
        labels: Uniform numbers that choose which labels are dropped, (N,).
        normal: Standard normal noise for the state and for the step's u, (2, N, C, H, W).
        dropout: Uniform numbers that choose the dropped channels, (N, channels), or None.
    """

    step_choice: Tensor
    labels: Tensor
    normal: Tensor
    dropout: Tensor | None

    @classmethod
    def draw(cls, like: Tensor, channels: int, generator: torch.Generator | None) -> "Noise":
        """Draw noise for a batch shaped like `like`, with dropout on this many channels."""
        n = len(like)
        options: Any = {"generator": generator, "device": like.device, "dtype": like.dtype}
        return cls(
            torch.cat([torch.rand(count, n, 1, 1, 1, **options) for count in (1, 2)]),
            torch.rand(n, **options),
            torch.randn(2, *like.shape, **options),
            torch.rand(n, channels, **options) if channels else None,
        )


def stratified(uniform: Tensor) -> Tensor:
    """Turn N uniform numbers into a stratified sample, with the i-th in (i / N, (i + 1) / N)."""
    n = len(uniform)
    return (torch.arange(n, device=uniform.device).view_as(uniform) + uniform) / n


def steps_of(uniform: Tensor, schedule: Schedule, objective: Objective) -> Diffusion:
    """Choose a forward step for each of N images, stratified from the lowest noise to the highest.

    Half of the steps come from the chain of the default length. The others come from chains
    whose lengths are log-uniform from 2 to `objective.most_steps`.
    """
    place, length, coin = uniform.unbind()
    steps = (2 * ((objective.most_steps + 1) / 2) ** length).floor()
    steps = steps.masked_fill(coin < 0.5, DEFAULT_STEPS)
    time = (stratified(place) - objective.to_image_share) / (1 - objective.to_image_share)
    k = (time * time.abs() ** LOW_NOISE_BIAS * steps).floor().clamp(min=-1).minimum(steps - 1)
    return Diffusion(schedule(k / steps).masked_fill(k < 0, 0), schedule((k + 1) / steps))


def loss_inputs(
    model: "ImageModel",
    images: Tensor,
    generator: torch.Generator | None,
    labels: Tensor | None = None,
    given: Tensor | None = None,
    *,
    like: Tensor | None = None,
) -> tuple[Tensor, Condition, Noise]:
    """Prepare a batch for `forward`: dequantise it, build its condition, and draw its noise.

    The results have the dtype and device of `like`, which by default are those of the weights.
    """
    are_latents = model.space.autoencoder is not None and images.is_floating_point()
    space = model.on_latents().space if are_latents else model.space
    x = space.states(images, model.like if like is None else like)
    bins, condition = space.bins(x), model.condition(None, len(x))
    uniform = torch.rand(x.shape, generator=generator, device=x.device, dtype=x.dtype)
    channels = cast(int, model.network.dropout_size) if model.training and model.dropout else 0
    noise = Noise.draw(x, channels, generator)
    if labels is not None and model.classes:
        condition = Condition(labels.to(condition.label))
    if model.given_space is not None:
        inputs = paired(model, None) if given is None else given
        condition = condition._replace(given=model.given_space.states(inputs, x))
    if model.spec.reads_known:
        known, missing = masks.random_known(x, bins, model.repair, generator)
        condition = condition._replace(known=known, missing=missing)
    return x + bins * (uniform - 0.5), condition, noise


def image_loss(
    model: "ImageModel", network: nn.Module, x_0: Tensor, condition: Condition, noise: Noise
) -> Tensor:
    """The loss per Haar coefficient, on one step for each of the images x_0 (N, C, H, W).

    It is the step's weighted negative log likelihood, plus the squared error of the final mean.
    """
    basis, objective = model.basis, OBJECTIVES[model.objective]
    n, u = noise.normal.unbind()
    diffusion = steps_of(noise.step_choice, model.schedule, objective)
    constants = StepConstants.of(diffusion, x_0)
    x_next = diffusion((x_0 + constants.s * n) * (1 + constants.s**2).rsqrt(), u)
    hidden = noise.labels < (NULL_SHARE if model.frequencies else NULL_SHARE_IF_SAMPLED)
    condition = condition._replace(label=condition.label.masked_fill(hidden, -1))
    inputs = constants.inputs(basis, x_next, condition, model.hints(condition))
    inputs = inputs._replace(is_training=True)
    if noise.dropout is not None:
        inputs = inputs._replace(dropout=(noise.dropout >= model.dropout) / (1 - model.dropout))
    truth = basis.transform(torch.stack([x_0, inputs.x - u / constants.slope]))
    prediction, truth, final_mean = _teacher_forced(network, inputs, truth)

    first = int(len(x_0) * objective.to_image_share)
    rows = slice(first, first + math.ceil(len(x_0) * FINAL_MEAN_SHARE))
    # The final mean denoises the last state that the network sees, which has this noise level.
    last_sigma = (constants.s if model.spec.autoregressive else constants.t)[rows]
    weight = (wiener_error(basis.spread, last_sigma) ** -2).masked_fill(constants.s[rows] == 0, 0)
    error = clipped_error if model.space.values.is_bounded else torch.sub
    final_mean_loss = (weight * error(final_mean(rows), x_0[rows]) ** 2).sum() / (2 * x_0.numel())
    # This weight is about 1 at the second step of four, and is capped where noise hides all shapes.
    emphasis = objective.emphasis if model.guide is not None else 0  # Format 1 keeps its loss.
    weight = ((constants.s / model.schedule.lowest).clamp(1, 20) / 2.2) ** emphasis
    weight = weight.masked_fill(constants.s == 0, objective.to_image_weight)
    return _step_loss(prediction, truth[0], truth[1], constants.tau, weight) + final_mean_loss


def _teacher_forced(
    network: nn.Module, inputs: Inputs, truth: Tensor
) -> tuple[Prediction, Tensor, FinalMean]:
    """Run the network with teacher forcing. `truth` stacks the Haar coefficients of x_0 and y.

    Returns:
        The predictions and the truth, with all groups concatenated on the last axis so that the
            loss is computed in one call, and the network's `FinalMean`.
    """
    groups: list[list[Tensor]] = []
    expected = inputs.basis.groups()
    wrong_order = "A network must yield each index of inputs.basis.groups(), in that order."

    def send_truth(index: Index, p: Prediction) -> Tensor:
        if [index] != expected[len(groups) : len(groups) + 1]:
            raise RevgenError(wrong_order)
        _check_prediction(p, truth[0][index].shape)
        groups.append([part.flatten(-3) for part in (truth[index], *p) if part is not None])
        return truth[1][index]

    if not hasattr(predictions := network(inputs), "send"):
        raise RevgenError("A network's forward must be a generator, which yields its predictions.")
    if not callable(final_mean := walk(predictions, send_truth)):
        raise RevgenError("A network's forward must return a function from rows to their images.")
    if len(groups) != len(expected):
        raise RevgenError(wrong_order)
    joined, *parts = [torch.cat(part, -1)[..., None, None, :] for part in zip(*groups, strict=True)]
    return Prediction(*parts), joined, final_mean


def _check_prediction(p: Prediction, shape: torch.Size) -> None:
    """Check the shapes of a prediction. Wrong ones could broadcast and train without any error."""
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
    """The step's loss, averaged over the coefficients:

        weight (-log p(y) - H(tau xi)) + WEAK_WEIGHT (weak mean - x_0)^2 / (variance + tau^2)

    H is the entropy of the noise in y, which no model can predict. Subtracting it makes the losses
    of different steps comparable. Only format 1 models have the second term.
    """
    to_image = tau == 0
    log_p = _antithetic_log_prob(p, x_0, y, tau)
    entropy = (tau.masked_fill(to_image, 1) * (2 * math.pi * math.e) ** 0.5).log()
    loss = (weight * (-log_p - entropy)).mean()
    if p.weak_mean is None:
        return loss
    variance = total_variance(p.log_weight, p.offset, p.variance).detach() + tau**2
    weak = ((p.weak_mean - x_0) ** 2 / variance).masked_fill(to_image, 0).mean()
    # This term grows as the model improves, so it adds to the gradient but not to the logged loss.
    return loss + WEAK_WEIGHT * (weak - weak.detach())


def _antithetic_log_prob(p: Prediction, x_0: Tensor, y: Tensor, tau: Tensor) -> Tensor:
    """Average the log density over y = x_0 + tau xi and x_0 - tau xi, to reduce its variance."""
    variance = p.variance + tau**2
    if len(variance) > 1:
        law = Mixture(p.log_weight, p.mean + p.offset, variance.sqrt())
        return (law.log_prob(y) + law.log_prob(2 * x_0 - y)) / 2
    squares = (x_0 - p.mean).square() + (y - x_0).square()
    return (squares / variance[0] + (2 * math.pi * variance[0]).log()) / -2


def clipped_error(mean: Tensor, x_0: Tensor) -> Tensor:
    """mean - x_0, or 0 where the mean overshoots a black or white pixel, which is clipped."""
    return (mean - x_0).masked_fill((x_0.abs() > 0.99) & (mean * x_0.sign() > 1), 0)
