"""What a trained model does with images: draw them, score them, encode and decode them.

Each function is also a method of `ImageModel`. Their `options` are the attributes of `Sampling`,
such as `steps` and `guidance`, where they draw images, and these conditions:

    label         the name of a class, or a list of names
    given         for a model of pairs, the input images
    known, mask   images, and where their pixels are unknown
    small         images at a half, a quarter or an eighth of the size

A condition has one row for all images or one for each. When new images are drawn, its rows repeat.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from revgen.core import noise, normal
from revgen.core.devices import arithmetic
from revgen.core.diffusion import DEFAULT_STEPS
from revgen.core.tensors import as_floats
from revgen.errors import RevgenError, check_integer, check_keys
from revgen.images import codes, sampler
from revgen.images.conditioner import DenoisingStep, NetworkConditioner
from revgen.images.conditions import KEYS, Conditions, drawn_labels, finite
from revgen.images.pixels import check_finite, count_of, gather
from revgen.images.sampling import Sampling
from revgen.networks.interface import Condition

if TYPE_CHECKING:
    from revgen.images.model import ImageModel


def sample(
    model: "ImageModel",
    n: int,
    *,
    seed: int = 0,
    first: int = 0,
    batch_size: int | None = None,
    **options: Any,
) -> Tensor:
    """Images number `first` to `first + n - 1` of a seed, as (n, C, H, W) on the CPU.

    They have the data's type and units. In float32 an image depends on its seed, number and
    conditions alone, to within rounding. With no condition, a model with classes draws each image's
    class too.
    """
    return gather(n, batches(model, n, seed=seed, first=first, batch_size=batch_size, **options))


def batches(
    model: "ImageModel",
    n: int,
    *,
    seed: int = 0,
    first: int = 0,
    batch_size: int | None = None,
    **options: Any,
) -> Iterator[Tensor]:
    """The images of `sample`, a batch at a time, in memory that does not grow with n."""
    sampling, inputs = _seeded(model, n, seed, first, options)
    return draw(model, sampling, map(inputs, model.parts(n, batch_size)))


def reverse(
    model: "ImageModel", v: Tensor | np.ndarray, *, batch_size: int | None = None, **options: Any
) -> Tensor:
    """The images of your own uniform v, of shape (N, *noise_shape). No class is drawn for them."""
    sampling, conditions, v = _with_noise(model, v, options)

    def inputs(part: slice) -> tuple[Tensor, Conditions]:
        z = NetworkConditioner.to_normal(v[part].to(model.device))
        return z, conditions.rows(range(len(v))[part])

    return gather(len(v), draw(model, sampling, map(inputs, model.parts(len(v), batch_size))))


def reverse_float(model: "ImageModel", v: Tensor, **options: Any) -> Tensor:
    """The images of `reverse` before they are rounded and clipped, differentiable in v.

    They are floats (N, C, H, W) in the data's units on the model's device, drawn as one batch. A
    model with an autoencoder returns its latents.
    """
    sampling, conditions, v = _with_noise(model, v, options)
    z = NetworkConditioner.to_normal(v.to(model.device)).to(model.like)
    condition = conditions.rows(range(len(v))).on_device(len(v))
    return model.space.in_data_units(sampling.render(model, z, condition))


@torch.inference_mode()
def states(model: "ImageModel", n: int, *, seed: int = 0, first: int = 0, **options: Any) -> Tensor:
    """The way from noise to the images of `sample`, as images (n, steps + 2, C, H, W)."""
    sampling, inputs = _seeded(model, n, seed, first, options)
    z, conditions = inputs(slice(None))
    blocks = z.to(model.like).unbind(1)
    with arithmetic(model.device, sampling.precision):
        chain = sampling.chain(model, conditions.on_device(n))
        found = list(chain.states(blocks))
        if not sampling.exact:
            found.append(DenoisingStep(**vars(chain[0])).back(found[-2], blocks[-1]))
    return as_images(model, torch.stack(found, 1).flatten(0, 1)).unflatten(0, (n, -1))


@torch.no_grad()
def trace(
    model: "ImageModel",
    images: Any,
    *,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    first: int = 0,
    dequantise: bool = True,
    **conditions: Any,
) -> codes.Trace:
    """A random forward path from each of a batch of images, under the exact chain.

    Image i uses stream `first + i` of the seed. It starts anywhere in its integers' bins, or
    without `dequantise` at their centres.
    """
    return next(_traces(model, images, steps, seed, first, len(images), conditions, dequantise))


def bits_per_dim(
    model: "ImageModel",
    images: Any,
    *,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    first: int = 0,
    batch_size: int | None = None,
    **conditions: Any,
) -> Tensor:
    """An estimate for each image, whose expectation bounds -log2 P(image | conditions) / (C H W).

    For floats, P is a density in the data's own units. With an autoencoder, it is that of the
    latents, and C, H and W are theirs. With a `mask` alone, the images are their own `known`.
    """
    count = count_of(images)
    traces = _traces(model, images, steps, seed, first, batch_size, conditions, dequantise=True)
    return gather(count, (found.bits.sum(1) for found in traces))


def encode(
    model: "ImageModel",
    images: Any,
    *,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    first: int = 0,
    batch_size: int | None = None,
    **conditions: Any,
) -> Tensor:
    """Codes (N, steps + 2, C, H, W) of images. Each seed gives an image another code.

    They are computed and kept in float64, so that `decode` returns every integer on any device and
    in any batch. With an autoencoder they are codes of the latents, which lose fine detail.
    """
    count, precise = count_of(images), copy.deepcopy(model).double()
    traces = _traces(precise, images, steps, seed, first, batch_size, conditions, dequantise=False)
    return gather(count, (found.z for found in traces))


@torch.no_grad()
def decode(
    model: "ImageModel", z: Any, *, batch_size: int | None = None, **conditions: Any
) -> Tensor:
    """The images of codes. Give the conditions that they were encoded with."""
    z, shape = as_floats("z", z), model.spec.shape
    if z.ndim != 5 or z.shape[1] < 3 or z.shape[2:] != shape:
        raise RevgenError(
            f"Codes have the shape (N, steps + 2, {str(shape)[1:]}, not {tuple(z.shape)}."
        )
    precise, sampling = copy.deepcopy(model).double(), Sampling(z.shape[1] - 2, exact=True)
    check_keys(conditions, KEYS)
    given = Conditions.of(precise, len(z), **conditions)

    def images(part: slice) -> Tensor:
        condition = given.rows(range(len(z))[part]).on_device(len(z[part]))
        return as_images(model, sampling.chain(precise, condition).decode(z[part].unbind(1)))

    return gather(len(z), map(images, model.parts(len(z), batch_size)))


@torch.no_grad()
def calibrated(model: "ImageModel", images: Any, **conditions: Any) -> "ImageModel":
    """A copy whose step down to the image has the spread that suits this batch of images.

    Training learns the spread of its own noisy weights' errors, and their average errs less.
    Only likelihoods, codes and `exact` use that step.
    """
    model, x = copy.deepcopy(model), model.space.states(images, model.like)
    x_0, (u,) = codes.draw_path(x, model.space.bins(x), steps=1, seed=0, first=0)
    model.last_step_scales.fill_(1)
    with arithmetic(model.device, "float32"):
        model.last_step_scales = codes.best_scales(model.chain(exact=True, **conditions)[0], x_0, u)
    return model


def settings(
    model: "ImageModel", options: dict[str, Any], count: int | None = None, draws: bool = False
) -> tuple[Sampling, Conditions]:
    """A user's keyword arguments, checked. The caller `draws` classes if none are named."""
    sampling = sampling_of(options, draws or options.get("label") is not None, KEYS)
    return sampling, Conditions.of(model, count, **{key: options.get(key) for key in KEYS})


def sampling_of(options: dict[str, Any], has_classes: bool, others: Sequence[str] = ()) -> Sampling:
    """The settings among a user's keyword arguments, which may also hold these `others`."""
    check_keys(options, [*(field.name for field in dataclasses.fields(Sampling)), *others])
    sampling = Sampling(**{key: value for key, value in options.items() if key not in others})
    if sampling.class_guidance and not has_classes:
        raise RevgenError("class_guidance pushes images towards a class. Name one with label.")
    return sampling


def draw(
    model: "ImageModel", sampling: Sampling, inputs: Iterable[tuple[Tensor, Conditions]]
) -> Iterator[Tensor]:
    """Images for each batch of z and its conditions, which they then meet exactly."""
    waiting: collections.deque[Conditions] = collections.deque()

    def on_device() -> Iterator[tuple[Tensor, Condition]]:
        for z, conditions in inputs:
            waiting.append(conditions)
            yield z, conditions.on_device(len(z))

    return (waiting.popleft().imposed_on(x) for x in sampler.draw(model, sampling, on_device()))


def as_images(model: "ImageModel", x: Tensor) -> Tensor:
    """The images of states, on the CPU."""
    check_finite(x.isfinite().all())
    return model.space.images(x).cpu()


def _with_noise(
    model: "ImageModel", v: Tensor | np.ndarray, options: dict[str, Any]
) -> tuple[Sampling, Conditions, Tensor]:
    """The checked settings and conditions, and a user's v as a tensor of the shape they need."""
    (sampling, conditions), v = settings(model, options), torch.as_tensor(v)
    shape = model.noise_shape(sampling.steps, sampling.exact)
    if v.shape[1:] != shape or len(v) == 0:
        raise RevgenError(
            f"v has the shape {tuple(v.shape)}, but steps={sampling.steps} and "
            f"exact={sampling.exact} need (N, {str(shape)[1:]}. See model.noise_shape."
        )
    return sampling, conditions, v


def _seeded(
    model: "ImageModel", n: int, seed: int, first: int, options: dict[str, Any]
) -> tuple[Sampling, Callable[[slice], tuple[Tensor, Conditions]]]:
    """The settings, and what gives z and the conditions for a part of these images of a seed."""
    check_integer("seed", seed, 0, noise.MAX_KEY)
    draws = bool(model.frequencies) and all(options.get(key) is None for key in KEYS)
    sampling, conditions = settings(model, options, None, draws)
    streams = noise.streams("sample", first, n)
    shape = model.noise_shape(sampling.steps, sampling.exact)

    def inputs(part: slice) -> tuple[Tensor, Conditions]:
        rows = range(n)[part]
        z = normal.quantile(noise.uniform(seed, streams[part], shape, model.device))
        if draws:
            return z, Conditions(model, drawn_labels(model, seed, first + rows.start, len(rows)))
        return z, conditions.rows(rows)

    return sampling, inputs


def _traces(
    model: "ImageModel",
    images: Any,
    steps: int,
    seed: int,
    first: int,
    batch_size: int | None,
    conditions: dict[str, Any],
    dequantise: bool,
) -> Iterator[codes.Trace]:
    check_keys(conditions, KEYS)
    if conditions.get("mask") is not None and conditions.get("known") is None:
        conditions = conditions | {"known": images}
    sampling, count = Sampling(steps, exact=True), len(images)
    given = Conditions.of(model, count, **conditions)
    for part in model.parts(count, batch_size):
        with torch.no_grad(), arithmetic(model.device, "float32"):
            x = finite(model.space.states(images[part], model.like))
            chain = sampling.chain(model, given.rows(range(count)[part]).on_device(len(x)))
            bins = model.space.bins(x) if dequantise else 0
            path = codes.draw_path(x, bins, len(chain), seed, first + part.start)
            found = codes.trace(chain, *path, model.space.scale(x.device))
        yield found
