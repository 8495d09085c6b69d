"""Everything that a trained model does with images: sampling, likelihoods, encoding, decoding.

Most of the public functions are methods of `ImageModel`. Those that generate images take the fields
of `Sampling` as options, such as `steps` and `guidance`. All the methods take these conditions:

    label         the name of a class, or a list of names
    given         for a model of pairs, the input images
    known, mask   images, and where their pixels are unknown
    small         images at a half, a quarter or an eighth of the size

A condition has one row for all images, or one row for each. In sampling, its rows are cycled.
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
from revgen.images.batches import check_finite, count_of, gather
from revgen.images.conditioner import NetworkConditioner
from revgen.images.conditions import KEYS, UserConditions, drawn_labels, finite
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
    """Generate images number `first` to `first + n - 1` of a seed, as (n, C, H, W) on the CPU.

    They have the data's dtype and units. In float32, an image depends only on its seed, number and
    conditions, up to rounding. With no condition, a model with classes also draws a random class
    for each image.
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
    """Yield the images of `sample` a batch at a time, in memory that does not grow with n."""
    sampling, inputs = _seeded(model, n, seed, first, options)
    return draw(model, sampling, map(inputs, model.batch_slices(n, batch_size)))


def reverse(
    model: "ImageModel", v: Tensor | np.ndarray, *, batch_size: int | None = None, **options: Any
) -> Tensor:
    """Generate images from your own uniform noise v, (N, *noise_shape). No class is drawn."""
    sampling, conditions, v = _with_noise(model, v, options)

    def inputs(part: slice) -> tuple[Tensor, UserConditions]:
        z = NetworkConditioner.to_normal(v[part].to(model.device))
        return z, conditions.rows(range(len(v))[part])

    parts = model.batch_slices(len(v), batch_size)
    return gather(len(v), draw(model, sampling, map(inputs, parts)))


def reverse_float(model: "ImageModel", v: Tensor, **options: Any) -> Tensor:
    """The images of `reverse` before they are rounded and clipped, differentiable in v.

    They are floats (N, C, H, W) in the data's units on the model's device, drawn as one batch. A
    model with an autoencoder returns its latents. With `small`, `reverse` also shifts each block to
    its exact mean, which this leaves out.
    """
    sampling, conditions, v = _with_noise(model, v, options)
    z = NetworkConditioner.to_normal(v.to(model.device)).to(model.like)
    condition = conditions.rows(range(len(v))).on_device(len(v))
    return model.space.in_data_units(sampling.render(model, z, condition))


@torch.no_grad()
def states(model: "ImageModel", n: int, *, seed: int = 0, first: int = 0, **options: Any) -> Tensor:
    """The intermediate states from noise to the images of `sample`, (n, steps + 2, C, H, W)."""
    sampling, inputs = _seeded(model, n, seed, first, options)
    z, conditions = inputs(slice(None))
    *found, x = sampling.states(model, z.to(model.like), conditions.on_device(n))
    noisy = as_images(model, torch.stack(found, 1).flatten(0, 1)).unflatten(0, (n, -1))
    images = as_images(model, x)
    return torch.from_numpy(np.concatenate([noisy, conditions.imposed_on(images)[:, None]], 1))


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
    """Run a batch of images forward with random noise, and return their codes and bits.

    Image i uses random stream `first + i` of the seed. With `dequantise`, integer pixels start at a
    uniformly random point of their bins. Without it, they start at the bins' centres.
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
    """Estimate an upper bound on -log2 P(image | conditions) / (C H W) for each image.

    The estimate uses one random path, and the bound holds for its expectation. For floats, P is a
    density in the data's units. With an autoencoder, it is the density of the latents, and C, H and
    W are theirs. Given a `mask` without `known`, the known pixels come from `images`.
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
    """Compute latent codes (N, steps + 2, C, H, W) of images. Each seed gives different codes.

    They are computed and kept in float64, so that `decode` recovers integer pixels exactly, on any
    device and at any batch size. With an autoencoder they encode its latents, which lose detail.
    """
    count, precise = count_of(images), copy.deepcopy(model).double()
    traces = _traces(precise, images, steps, seed, first, batch_size, conditions, dequantise=False)
    return gather(count, (found.z for found in traces))


@torch.no_grad()
def decode(
    model: "ImageModel", z: Any, *, batch_size: int | None = None, **conditions: Any
) -> Tensor:
    """Recover images from their codes. Give the conditions that they were encoded with."""
    z, shape = as_floats("z", z), model.spec.shape
    if z.ndim != 5 or z.shape[1] < 3 or z.shape[2:] != shape:
        raise RevgenError(
            f"Codes have the shape (N, steps + 2, {str(shape)[1:]}, not {tuple(z.shape)}."
        )
    precise, sampling = copy.deepcopy(model).double(), Sampling(z.shape[1] - 2, exact=True)
    check_keys(conditions, KEYS)
    checked = UserConditions.of(precise, len(z), **conditions)

    def images(part: slice) -> Tensor:
        condition = checked.rows(range(len(z))[part]).on_device(len(z[part]))
        return as_images(model, sampling.chain(precise, condition).decode(z[part].unbind(1)))

    return gather(len(z), map(images, model.batch_slices(len(z), batch_size)))


@torch.no_grad()
def calibrated(model: "ImageModel", images: Any, **conditions: Any) -> "ImageModel":
    """Return a copy whose last step, down to the image, has its scales fitted to these images.

    Training learns scales that suit the errors of the raw weights, but the EMA weights make smaller
    errors. Only likelihoods, codes and sampling with `exact` use that step.
    """
    model, x = copy.deepcopy(model), model.space.states(images, model.like)
    x_0, (u,) = codes.draw_path(x, model.space.bins(x), steps=1, seed=0, first=0)
    model.last_step_scales.fill_(1)
    with arithmetic(model.device, "float32"):
        model.last_step_scales = codes.best_scales(model.chain(exact=True, **conditions)[0], x_0, u)
    return model


def parse_options(
    model: "ImageModel",
    options: dict[str, Any],
    count: int | None = None,
    draws_labels: bool = False,
) -> tuple[Sampling, UserConditions]:
    """Validate a user's keyword arguments, and split them into settings and conditions.

    `draws_labels` says that the caller will draw random classes, which allows class guidance.
    """
    sampling = sampling_of(options, draws_labels or options.get("label") is not None, KEYS)
    return sampling, UserConditions.of(model, count, **{key: options.get(key) for key in KEYS})


def sampling_of(options: dict[str, Any], has_classes: bool, others: Sequence[str] = ()) -> Sampling:
    """Build `Sampling` from a user's keyword arguments. Keys in `others` are skipped."""
    check_keys(options, [*(field.name for field in dataclasses.fields(Sampling)), *others])
    sampling = Sampling(**{key: value for key, value in options.items() if key not in others})
    if sampling.class_guidance and not has_classes:
        raise RevgenError("class_guidance pushes images towards a class. Name one with label.")
    return sampling


def draw(
    model: "ImageModel", sampling: Sampling, inputs: Iterable[tuple[Tensor, UserConditions]]
) -> Iterator[Tensor]:
    """Yield images for each batch of (z, conditions), corrected to match what is known exactly."""
    waiting: collections.deque[UserConditions] = collections.deque()

    def on_device() -> Iterator[tuple[Tensor, Condition]]:
        for z, conditions in inputs:
            waiting.append(conditions)
            yield z, conditions.on_device(len(z))

    return (waiting.popleft().imposed_on(x) for x in sampler.draw(model, sampling, on_device()))


def as_images(model: "ImageModel", x: Tensor) -> Tensor:
    """Convert states to images on the CPU, or raise an error if they are not finite."""
    check_finite(x.isfinite().all())
    return model.space.images(x).cpu()


def _with_noise(
    model: "ImageModel", v: Tensor | np.ndarray, options: dict[str, Any]
) -> tuple[Sampling, UserConditions, Tensor]:
    """Validate a user's options and noise v, whose shape must suit the number of steps."""
    (sampling, conditions), v = parse_options(model, options), torch.as_tensor(v)
    shape = model.noise_shape(sampling.steps, sampling.exact)
    if v.shape[1:] != shape or len(v) == 0:
        raise RevgenError(
            f"v has the shape {tuple(v.shape)}, but steps={sampling.steps} and "
            f"exact={sampling.exact} need (N, {str(shape)[1:]}. See model.noise_shape."
        )
    return sampling, conditions, v


def _seeded(
    model: "ImageModel", n: int, seed: int, first: int, options: dict[str, Any]
) -> tuple[Sampling, Callable[[slice], tuple[Tensor, UserConditions]]]:
    """Return the settings, and a function from a slice of the images to their z and conditions."""
    check_integer("seed", seed, 0, noise.MAX_KEY)
    draws_labels = bool(model.frequencies) and all(options.get(key) is None for key in KEYS)
    sampling, conditions = parse_options(model, options, None, draws_labels)
    streams = noise.streams("sample", first, n)
    shape = model.noise_shape(sampling.steps, sampling.exact)

    def inputs(part: slice) -> tuple[Tensor, UserConditions]:
        rows = range(n)[part]
        z = normal.quantile(noise.uniform(seed, streams[part], shape, model.device))
        if draws_labels:
            labels = drawn_labels(model, seed, first + rows.start, len(rows))
            return z, UserConditions(model, labels)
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
    checked = UserConditions.of(model, count, **conditions)
    for part in model.batch_slices(count, batch_size):
        with torch.no_grad(), arithmetic(model.device, "float32"):
            x = finite(model.space.states(images[part], model.like))
            chain = sampling.chain(model, checked.rows(range(count)[part]).on_device(len(x)))
            bins = model.space.bins(x) if dequantise else 0
            path = codes.draw_path(x, bins, len(chain), seed, first + part.start)
            found = codes.trace(chain, *path, model.space.scale(x.device))
        yield found
