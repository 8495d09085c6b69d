"""New images from the codes of given ones."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from revgen.core import noise, normal
from revgen.errors import RevgenError, check_integer, check_number
from revgen.learned.loss import DEFAULT_STEPS
from revgen.learned.model import ImageModel
from revgen.learned.pixels import as_bytes

MAX_FRAMES = 1024


@torch.no_grad()
def vary(
    model: ImageModel,
    images: Any,
    strength: float = 0.5,
    *,
    seed: int = 0,
    first: int = 0,
    steps: int = DEFAULT_STEPS,
    guidance: float | None = None,
    label: str | None = None,
    class_guidance: float = 0.0,
) -> Tensor:
    """A variation of each uint8 image, which keeps its coarse steps and redraws the rest.

    Strength 0 returns the images, and 1 forgets them. A step is guided as far as it is redrawn.
    """
    check_number("strength", strength, 0, 1)
    precise = copy.deepcopy(model).double()
    chain = precise.chain(steps, exact=True, label=label)
    guided = model.chain(steps, guidance, label=label, class_guidance=class_guidance)
    shares = (strength * (steps + 1) - torch.arange(steps + 1.0, dtype=torch.float64)).clamp(0, 1)
    for step, full, share in zip(chain.steps[1:], guided, shares[1:].tolist(), strict=True):
        step.conditioner.guidance = 1 + share * (full.conditioner.guidance - 1)
        step.conditioner.class_guidance = share * class_guidance
    # The first state hardly shows in the image, so it goes with the noisiest step.
    by_block = torch.cat([shares[-1:], shares.flip(0)]).view(-1, 1, 1, 1)

    def redraw(batch: Any, place: int) -> Tensor:
        z = model.encode(batch, seed=seed, first=first + place, steps=steps, label=label)
        streams = noise.streams("vary", first + place, len(z))
        fresh = normal.quantile(noise.uniform(seed, streams, z.shape[1:]))
        return as_bytes(chain.decode(_between(z, fresh, by_block).unbind(1)))

    return model.by_batch(redraw, images)


def interpolate(
    model: ImageModel,
    images: Any,
    n: int = 8,
    *,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    label: str | None = None,
) -> Tensor:
    """n frames from each uint8 image to the next, the images themselves included."""
    check_integer("n", n, 2, MAX_FRAMES)
    if not 2 <= len(images) <= 1 + (MAX_FRAMES - 1) // (n - 1):
        raise RevgenError(
            f"A strip needs two images or more, and has at most {MAX_FRAMES} frames. "
            f"There are {len(images)} images, with n={n}."
        )
    z = model.encode(images, steps=steps, seed=seed, label=label)
    shares = torch.linspace(0, 1, n, dtype=z.dtype)[:-1].view(-1, 1, 1, 1, 1)
    frames = _between(z[:-1, None], z[1:, None], shares).flatten(0, 1)
    return model.decode(torch.cat([frames, z[-1:]]), label=label)


def _between(a: Tensor, b: Tensor, share: Tensor) -> Tensor:
    """From a to b along a quarter circle, on which independent codes stay standard normal."""
    return a * (share * math.pi / 2).cos() + b * (share * math.pi / 2).sin()
