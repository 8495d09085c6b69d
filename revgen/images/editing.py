"""Makes variations of images and interpolations between them, by changing their latent codes."""

import math
from typing import Any

import torch
from torch import Tensor

from revgen.core import noise, normal
from revgen.core.chain import Chain
from revgen.core.devices import arithmetic
from revgen.core.diffusion import DEFAULT_STEPS
from revgen.errors import RevgenError, check_integer, check_number
from revgen.images import codes
from revgen.images.batches import count_of, gather
from revgen.images.conditions import finite
from revgen.images.inference import as_images, parse_options
from revgen.images.model import ImageModel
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
    label: Any = None,
    class_guidance: float = 0.0,
    temperature: float | None = None,
    given: Any = None,
) -> Tensor:
    """A variation of each image: keep the noise of its noisiest steps, and redraw the others.

    A `strength` of 0 returns the images, and 1 gives unrelated samples. In between, one step is
    redrawn only in part, and its guidance is weakened in proportion.
    """
    check_number("strength", strength, 0, 1)
    options: dict[str, Any] = {
        "steps": steps,
        "guidance": guidance,
        "class_guidance": class_guidance,
    }
    options |= {"temperature": temperature, "label": label, "given": given}
    sampling, conditions = parse_options(model, options, count_of(images))
    # Steps whose noise is kept would only retrace the forward path, so they are never run. The
    # `count` least noisy steps are redrawn, the noisiest of them only by the fraction `share`.
    count = max(1, math.ceil(strength * (steps + 1)))
    share = strength * (steps + 1) - (count - 1)

    def redraw(part: slice) -> Tensor:
        x = finite(model.space.states(images[part], model.like))
        if strength == 0:
            return model.space.checked(images[part]).cpu()
        condition = conditions.rows(range(len(images))[part]).on_device(len(x))
        exact = Sampling(steps, exact=True).chain(model, condition)
        redrawn = [exact[0], *sampling.chain(model, condition)][:count]
        redrawn[-1].conditioner.guidance = redrawn[-1].conditioner.guidance.weakened(share)
        x, u = codes.draw_path(x, 0, count, seed, first + part.start)
        for step, u_k in zip(redrawn, u, strict=True):
            x = step.system(x, u_k)
        streams = noise.streams("vary", first + part.start, len(x))
        v = noise.uniform(seed, streams, model.noise_shape(steps, exact=True), model.device)
        start, *z = normal.quantile(v).to(x).unbind(1)
        z = z[-count:]
        z[0] = _between(exact[count - 1].encode(x, u[-1]), z[0], share)
        # The starting state has little effect, so it is redrawn with the noisiest step.
        if count == len(exact):
            x = exact.start.decode(None, _between(exact.start.encode(None, x), start, share))
        *_, x = Chain(redrawn, exact.start).states_from(x, z)
        return as_images(model, x)

    with arithmetic(model.device, "float32"):
        return gather(count_of(images), map(redraw, model.batch_slices(len(images))))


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
    """Interpolate in latent space, with n frames from each image to the next, both included."""
    check_integer("n", n, 2, MAX_FRAMES)
    if not 2 <= count_of(images) <= 1 + (MAX_FRAMES - 1) // (n - 1):
        raise RevgenError(
            f"A strip needs two images or more, and has at most {MAX_FRAMES} frames. "
            f"There are {len(images)} images, with n={n}."
        )
    if model.given_space is not None:
        raise RevgenError("A model of pairs cannot interpolate, since each frame needs an input.")
    z = model.encode(images, steps=steps, seed=seed, label=label).to(model.like)
    sampling, count = Sampling(steps, exact=True), 1 + (len(z) - 1) * (n - 1)

    def draw(part: slice) -> Tensor:
        places = (divmod(frame, n - 1) for frame in range(count)[part])
        blocks = [_between(z[i], z[(i + 1) % len(z)], j / (n - 1)) for i, j in places]
        return as_images(model, sampling.render(model, torch.stack(blocks), model.condition(label)))

    frames = gather(count, map(draw, model.batch_slices(count)))
    # Decoding is exact only in float64, so put the original images back.
    frames[:: n - 1] = model.space.checked(images)
    return frames


def _between(a: Tensor, b: Tensor, share: float) -> Tensor:
    """Interpolate from a to b on a quarter circle, which keeps independent codes N(0, 1)."""
    return a * math.cos(share * math.pi / 2) + b * math.sin(share * math.pi / 2)
