"""Inpainting, upscaling and image-to-image translation, for arrays or files of any size.

The `options` of each function are `seed`, `first`, `batch_size`, `label`, `given` and the fields of
`Sampling`, such as `steps`, `guidance` and `exact`. Each function returns images (N, C, H, W) in
the model's dtype and units. With `n`, it returns (N, n, C, H, W), with n samples for each input.
They come in antithetic pairs, from the noise v and from 1 - v, which makes their mean more
accurate.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revgen.core import noise
from revgen.core.devices import host_memory
from revgen.data import full_size
from revgen.data.array_reader import ArraySource
from revgen.data.frames import MAX_PIXELS
from revgen.data.spec import Request
from revgen.errors import RevgenError, check_choice, check_integer
from revgen.images import inference, tiles
from revgen.images.conditions import (
    FACTORS,
    UserConditions,
    as_mask,
    factor_of,
    known_from_small,
    labels_of,
    paired,
)
from revgen.images.model import ImageModel
from revgen.networks.interface import NOTHING_KNOWN
from revgen.storage.output import PathLike

MAX_DRAWS = 1024
NOTHING_TO_DRAW = (
    "There is nothing to draw. Give a mask that is white or true where to draw, an image with "
    "transparent pixels, or extend."
)
MEMORY_OVERHEAD = 5
"""Sampling needs about this many times the memory of its results."""


def inpaint(
    model: ImageModel,
    images: Any,
    mask: Any = None,
    *,
    n: int | None = None,
    extend: int | Sequence[int] = 0,
    **options: Any,
) -> Tensor:
    """Sample new pixels where the mask is true or white. All other pixels are returned unchanged.

    Args:
        model: Any image model, trained with or without `repair`.
        images: An array (N, C, H, W) of any height and width, or a file or a folder.
        mask: (H, W) for all images, or (N, H, W), or a file or a folder. By default, the holes are
            the transparent pixels of files and any NaN values.
        n: The number of samples for each image. If it is given, the result is (N, n, C, H, W).
        extend: How many pixels to outpaint beyond every edge, or (top, bottom, left, right).
    """
    has_mask = mask is not None
    if _is_path(images):
        _, images, found = zip(*with_holes(model, images, mask), strict=True)
        images, found = _stacked(images), _stacked(found)
        if mask is None or _is_path(mask):
            mask = found
        else:
            mask = as_mask(mask, found.shape[1:]).numpy()[:, 0]
            if len(mask) in (1, len(found)) and not model.values.alpha:
                mask = mask | found  # A model without alpha must fill transparent pixels too.
    elif _is_path(mask):
        mask = _stacked(full_size.each_mask(mask))
    known = model.space.checked(images, any_size=True).cpu()
    holes = as_mask(known.isnan().any(1) if mask is None else mask, known.shape[2:])
    (top, bottom, left, right), (height, width) = edges_of(extend), known.shape[2:]
    if not has_mask and not holes.any() and not top + bottom + left + right:
        raise RevgenError(NOTHING_TO_DRAW)
    _check_size(len(known), n, known, (top + height + bottom, left + width + right))
    margins = (0, 0), (0, 0), (top, bottom), (left, right)
    known = torch.from_numpy(np.pad(known.numpy(), margins))
    missing = np.pad(NOTHING_KNOWN * holes.to(torch.uint8), margins, constant_values=NOTHING_KNOWN)
    return _sample(model, known, torch.from_numpy(missing), 1, n, **options)


def edges_of(extend: Any) -> list[int]:
    """Validate `extend`, and return it as [top, bottom, left, right]."""
    edges = list(extend) if isinstance(extend, Sequence) else 4 * [extend]
    if len(edges) != 4:
        raise RevgenError(f"extend must be one number or [top,bottom,left,right], not {extend!r}.")
    for edge in edges:
        check_integer("extend", edge, 0, math.isqrt(MAX_PIXELS))
    return edges


def upscale(
    model: ImageModel,
    images: Any,
    factor: int | None = None,
    *,
    n: int | None = None,
    **options: Any,
) -> Tensor:
    """Enlarge images by sampling new detail. Each output block averages to its input pixel.

    Args:
        model: Any image model, trained with or without `repair`.
        images: An array (N, C, H, W) of any height and width, or a file or a folder.
        factor: 2, 4 or 8. By default, the factor that brings the images to the model's size.
        n: The number of samples for each image. If it is given, the result has an axis for them.
    """
    if _is_path(images):
        images = _stacked(x for _, x, _ in full_size.each_image(images, model))
    small = model.space.checked(images, any_size=True).cpu()
    inferred = factor_of(small.shape[2:], model.shape[1:])
    if factor is None and inferred is None:
        raise RevgenError(
            f"The images are {small.shape[2]}x{small.shape[3]} pixels, which is not a half, a "
            f"quarter or an eighth of the model's {model.shape[1]}x{model.shape[2]}. Say how many "
            "times to enlarge them, with factor=2, 4 or 8."
        )
    times: Any = inferred if factor is None else factor
    check_integer("factor", times, 2)
    check_choice("factor", times, [f for f in FACTORS if f <= min(model.shape[1:])])
    size = model.shape[1:] if factor is None else [times * side for side in small.shape[2:]]
    _check_size(len(small), n, small, size)
    known, missing = known_from_small(small, times, size)
    return _sample(model, known, missing, times, n, **options)


def translate(model: ImageModel, given: Any, *, n: int | None = None, **options: Any) -> Tensor:
    """Sample outputs for the inputs `given`, with a model that was trained on pairs.

    `given` is an array, a file or a folder, and is prepared as in training. A model that was
    trained on crops takes inputs of any size. Any other model resizes them to its own size.
    """
    return from_inputs(model, inputs_of(model, given), n=n, **options)


def from_inputs(model: ImageModel, given: Any, *, n: int | None, **options: Any) -> Tensor:
    """Like `translate`, for inputs that are already prepared."""
    inputs: Any = paired(model, given, any_size=True)
    size = inputs.shape[2:]
    blank = torch.from_numpy(np.zeros((1, model.shape[0], *size), model.values.dtype))
    _check_size(len(inputs), n, blank, size)
    missing = torch.full((1, 1, *size), NOTHING_KNOWN, dtype=torch.uint8, device="cpu")
    return _sample(
        model, blank.expand(len(inputs), -1, -1, -1), missing, 1, n, given=inputs, **options
    )


def with_holes(
    model: ImageModel, images: PathLike, mask: Any
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield (name, image, mask) for each image at a path.

    Unless `mask` is a path too, the mask is only the image's own transparent or NaN pixels.
    """
    found = full_size.each_image(images, model, holes=True)
    if not _is_path(mask):
        return found
    partner = full_size.partner_reader(mask, full_size.each_mask)
    return (
        (name, x, _merge_masks(name, partner(name), transparent & (not model.values.alpha)))
        for name, x, transparent in found
    )


def inputs_of(model: ImageModel, given: Any) -> Any:
    """Read and resize the inputs of a model of pairs, as they were in training."""
    if model.given_space is None or given is None:
        return given  # `paired` raises the error for this.
    if _is_path(given):
        return _stacked(x for _, x in full_size.each_input(given, model))
    spec, checked = full_size.input_spec(model), paired(model, given, any_size=True)
    arrays = ArraySource(checked, Request(channels=spec.channels), "given")
    return _stacked(x for x, _ in arrays.prepared(spec))


def _merge_masks(name: str, mask: np.ndarray, transparent: np.ndarray) -> np.ndarray:
    """Combine a mask from a file with the image's transparent pixels."""
    if mask.shape != transparent.shape:
        raise RevgenError(
            f"{name} is {transparent.shape[0]}x{transparent.shape[1]} pixels, and its mask is "
            f"{mask.shape[0]}x{mask.shape[1]} (height x width). They must be the same."
        )
    return mask | transparent


def _sample(
    model: ImageModel,
    known: Tensor,
    missing: Tensor,
    factor: int,
    n: int | None,
    seed: int = 0,
    first: int = 0,
    batch_size: int | None = None,
    label: Any = None,
    given: Any = None,
    **options: Any,
) -> Tensor:
    """Complete the images `known`, tile by tile. `missing` is as in `Condition`."""
    check_integer("seed", seed, 0, noise.MAX_KEY)
    check_integer("first", first, 0, tiles.STREAMS_OF_A_TILE // MAX_DRAWS)
    sampling = inference.sampling_of(options, has_classes=label is not None)
    inputs = paired(model, inputs_of(model, given) if _is_path(given) else given, any_size=True)
    if inputs is not None and inputs.shape[2:] != known.shape[2:]:
        raise RevgenError(
            f"given is {tuple(inputs.shape[2:])} pixels, and the result {tuple(known.shape[2:])}. "
            "They must be the same."
        )
    conditions = UserConditions(model, labels_of(label, model.classes), inputs, known, missing)
    conditions.check_rows(count := len(known))
    repeated = conditions.rows(np.arange(count).repeat(n or 1))
    drawn = tiles.complete(repeated, sampling, factor, seed, first * (n or 1), n or 1, batch_size)
    return drawn if n is None else drawn.unflatten(0, (count, n))


def _check_size(count: int, n: int | None, like: Tensor, size: Sequence[int]) -> None:
    """Refuse results that would exceed the pixel limit or this machine's memory."""
    check_integer("n", 1 if n is None else n, 1, MAX_DRAWS)
    if count == 0:
        raise RevgenError("There are no images to work on.")
    if (pixels := math.prod(size)) > MAX_PIXELS:
        raise RevgenError(
            f"A result would have {pixels:,} pixels, and the limit is {MAX_PIXELS:,}."
        )
    needed = MEMORY_OVERHEAD * count * (n or 1) * pixels * (like.shape[1] * like.element_size() + 1)
    if needed > host_memory():
        raise RevgenError(
            f"These results need {needed / 1e9:,.1f} GB, which is more memory than this machine "
            "has. Lower n, or give fewer images at a time."
        )


def _is_path(x: Any) -> bool:
    return isinstance(x, str | os.PathLike)


def _stacked(arrays: Iterable[np.ndarray]) -> np.ndarray:
    found = list(arrays)
    if len(sizes := {x.shape for x in found}) > 1:
        raise RevgenError(f"The files have {len(sizes)} different sizes. Give one at a time.")
    return np.stack(found)
