"""Chooses a model's default guidance and temperature, with no feature network and no download.

Samples are compared with real images by simple statistics of their Haar details: the contrast and
the sparsity on each level. Up to a point, more guidance improves samples in ways that those miss.
Beyond it, no temperature can restore the statistics. So the search rewards guidance a little.
"""

import functools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from revgen.images.sampling import Defaults
from revgen.networks import haar

if TYPE_CHECKING:
    from revgen.images.model import ImageModel

GUIDANCE_REWARD = 0.3
"""The distance that one unit of guidance is worth. It was set on CIFAR-10 and Fashion-MNIST."""
GUIDANCE_INCREMENT, COOLING_INCREMENT, MOST_MOVES = 0.125, 0.15, 2
"""The search makes at most MOST_MOVES moves of these sizes from the untuned defaults.

A move of the temperature changes its logarithm by that share.
"""
SAMPLED_PIXELS, SAMPLE_COUNTS = 2**18, (32, 256)
"""Each trial draws about this many pixels, in a number of images within this range."""
TRIALS = 6
"""About how many trials a search takes."""


def sample_count(model: "ImageModel") -> int:
    """How many images each trial draws."""
    least, most = SAMPLE_COUNTS
    return min(most, max(least, SAMPLED_PIXELS // math.prod(model.spec.shape[1:])))


@torch.no_grad()
def best_defaults(model: "ImageModel", images: Any) -> Defaults:
    """Search for the best guidance and then the best temperature, against the real `images`."""
    real, start = statistics(model, images), Defaults()

    def candidate(guidance_moves: int, temperature_moves: int) -> Defaults:
        guidance = start.guidance + guidance_moves * GUIDANCE_INCREMENT
        temperature = start.temperature_for(guidance) ** (1 - COOLING_INCREMENT * temperature_moves)
        return Defaults(round(guidance, 3), round(temperature, 3))

    @functools.cache
    def cost(defaults: Defaults) -> float:
        # All trials share their noise, so few images are enough to rank them.
        samples = model.sample(sample_count(model), **vars(defaults))
        return distance(statistics(model, samples), real) - GUIDANCE_REWARD * defaults.guidance

    guidance_moves = _descend(lambda k: cost(candidate(k, 0)))
    return candidate(guidance_moves, _descend(lambda k: cost(candidate(guidance_moves, k))))


def statistics(model: "ImageModel", images: Any) -> Tensor:
    """The log RMS and the mean log magnitude of each level's luma and chroma details, per image."""
    columns = []
    for level in model.basis.pyramid(model.space.states(images, model.like)):
        for channels in haar.colours(level.shape[2]):
            details = level[1:, :, channels].transpose(0, 1).flatten(1)
            columns.append((details.square().mean(1) + 1e-4).log() / 2)
            columns.append((details.abs() + 0.02).log().mean(1))
    return torch.stack(columns, 1)


def distance(drawn: Tensor, real: Tensor) -> float:
    """The Frechet distance with diagonal covariances, relative to the real images' variance."""
    (drawn_std, drawn_mean), (std, mean) = (
        torch.std_mean(x, 0, correction=0) for x in (drawn, real)
    )
    gaps = (drawn_mean - mean).square() + (drawn_std - std).square()
    return float(gaps.sum() / (std.square() + 0.01).sum())


def _descend(cost: Any) -> int:
    """The local minimum of a function on the integers that is reached by walking from 0."""
    best = 0
    for direction in 1, -1:
        while abs(best + direction) <= MOST_MOVES and cost(best + direction) < cost(best):
            best += direction
    return best
