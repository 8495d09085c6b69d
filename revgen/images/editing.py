"""New images from the codes of given ones."""

import math
from typing import Any

import torch
from torch import Tensor

from revgen.core import noise, normal
from revgen.core.devices import arithmetic
from revgen.core.diffusion import DEFAULT_STEPS
from revgen.errors import RevgenError, check_integer, check_number
from revgen.images import codes
from revgen.images.model import ImageModel
from revgen.images.pixels import as_bytes, as_images, count_of, gather
from revgen.images.sampling import Sampling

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
    exact = model.chain(steps, exact=True, label=label)
    guided = model.chain(steps, guidance, label=label, class_guidance=class_guidance)
    # The steps that are kept would only replay the forward path, so that path stops short of them.
    count = max(1, math.ceil(strength * len(exact)))
    redrawn, share = [exact[0], *guided][:count], strength * len(exact) - (count - 1)
    partial = redrawn[-1].conditioner
    partial.guidance = partial.guidance.times(share)

    def redraw(part: slice) -> Tensor:
        pixels = as_images(images[part], model.shape).to(model.temperature)
        x, u = codes.draw_path(pixels, count, seed, first + part.start, dequantise=False)
        if strength == 0:
            return as_bytes(x)
        for step, u_k in zip(redrawn, u, strict=True):
            x = step.system(x, u_k)
        streams = noise.streams("vary", first + part.start, len(x))
        v = noise.uniform(seed, streams, model.noise_shape(steps, exact=True), model.device)
        start, *z = normal.quantile(v).to(x).unbind(1)
        z = z[-count:]
        z[0] = _between(exact[count - 1].encode(x, u[-1]), z[0], share)
        if count == len(exact):  # The first state hardly shows, so it goes with the noisiest step.
            x = exact.start.decode(None, _between(exact.start.encode(None, x), start, share))
        for step, block in zip(reversed(redrawn), z, strict=True):
            x = step.back(x, block)
        return as_bytes(x)

    with arithmetic(model.device, "float32"):
        return gather(count_of(images), map(redraw, model.parts(len(images))))


@torch.no_grad()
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
    if not 2 <= count_of(images) <= 1 + (MAX_FRAMES - 1) // (n - 1):
        raise RevgenError(
            f"A strip needs two images or more, and has at most {MAX_FRAMES} frames. "
            f"There are {len(images)} images, with n={n}."
        )
    z = model.encode(images, steps=steps, seed=seed, label=label).to(model.temperature)
    sampling, count = Sampling(steps, exact=True, label=label), 1 + (len(z) - 1) * (n - 1)

    def draw(part: slice) -> Tensor:
        places = (divmod(frame, n - 1) for frame in range(count)[part])
        blocks = [_between(z[i], z[(i + 1) % len(z)], j / (n - 1)) for i, j in places]
        return as_bytes(model.render(torch.stack(blocks), model.condition(label), sampling))

    frames = gather(count, map(draw, model.parts(count)))
    frames[:: n - 1] = as_images(images).cpu()  # Only float64 would be sure to return them.
    return frames


def _between(a: Tensor, b: Tensor, share: float) -> Tensor:
    """From a to b along a quarter circle, on which independent codes stay standard normal."""
    return a * math.cos(share * math.pi / 2) + b * math.sin(share * math.pi / 2)
