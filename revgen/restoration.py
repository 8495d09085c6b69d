"""Filling in, enlarging and translating pictures of any size, given as arrays or as files.

The `options` of each function are `seed`, `first`, `batch_size`, `label`, `given` and the
attributes of `Sampling`, such as `steps`, `guidance` and `exact`. Each returns images (N, C, H, W)
in the model's type and units, or with `n` that many draws for each input, (N, n, C, H, W).
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revgen.core import noise
from revgen.core.devices import host_memory
from revgen.data import whole
from revgen.data.frames import MAX_PIXELS
from revgen.errors import RevgenError, check_choice, check_integer
from revgen.images import tiles, uses
from revgen.images.conditions import FACTORS, Conditions, as_mask, factor_of, labels_of, paired
from revgen.images.masks import enlarged
from revgen.images.model import ImageModel
from revgen.networks.interface import NOTHING_KNOWN
from revgen.storage.output import PathLike

MAX_DRAWS = 1024
COPIES_HELD = 5
"""Of the results, while they are drawn."""


def inpaint(
    model: ImageModel,
    images: Any,
    mask: Any = None,
    *,
    n: int | None = None,
    extend: int | Sequence[int] = 0,
    **options: Any,
) -> Tensor:
    """The images with new pixels where the mask is true, or white. All others stay as they are.

    Args:
        model: Any model. One that was trained with `repair` does far better.
        images: An array (N, C, H, W) of any height and width, or a file or a folder.
        mask: (H, W) for all images or (N, H, W), or a file or a folder. By default the holes are
            the clear pixels of files, and the NaN of arrays.
        extend: How many pixels to draw beyond each edge, or (top, bottom, left, right).
    """
    edges: list[Any] = (
        list(extend) if isinstance(extend, Sequence) and len(extend) == 4 else 4 * [extend]
    )
    for edge in edges:
        check_integer("extend", edge, 0, math.isqrt(MAX_PIXELS))
    if _is_path(images):
        _, images, mask = zip(*with_holes(model, images, mask), strict=True)
        images, mask = _stacked(images), _stacked(mask)
    elif _is_path(mask):
        mask = _stacked(whole.each_mask(mask))
    known = model.space.checked(images, any_size=True).cpu()
    holes = as_mask(known.isnan().any(1) if mask is None else mask, known.shape[2:])
    if not holes.any() and not any(edges):
        raise RevgenError(
            "There is nothing to draw. Give a mask that is white or true where to draw, an image "
            "with clear pixels, or extend."
        )
    _check_size(
        len(known), n, known, [known.shape[2] + sum(edges[:2]), known.shape[3] + sum(edges[2:])]
    )
    margins: Any = (0, 0), (0, 0), edges[:2], edges[2:]
    known = torch.from_numpy(np.pad(known.numpy(), margins))
    missing = np.pad(NOTHING_KNOWN * holes.to(torch.uint8), margins, constant_values=NOTHING_KNOWN)
    return _drawn(model, known, torch.from_numpy(missing), 1, n, **options)


def upscale(
    model: ImageModel,
    images: Any,
    factor: int | None = None,
    *,
    n: int | None = None,
    **options: Any,
) -> Tensor:
    """The images enlarged, with new detail. The mean of each block is the pixel that it came from.

    Args:
        model: Any model. One that was trained with `repair` does far better.
        images: An array (N, C, H, W) of any height and width, or a file or a folder.
        factor: 2, 4 or 8. It may be left out if it brings the images to the model's size.
    """
    small = model.space.checked(_arrays(model, images), any_size=True).cpu()
    own = factor_of(small.shape[2:], model.shape[1:])
    if factor is None and own is None:
        raise RevgenError(
            f"The images are {small.shape[2]}x{small.shape[3]} pixels, which is not a half, a "
            f"quarter or an eighth of the model's {model.shape[1]}x{model.shape[2]}. Say how many "
            "times to enlarge them, with factor=2, 4 or 8."
        )
    times: Any = own if factor is None else factor
    check_integer("factor", times, 2)
    check_choice("factor", times, [f for f in FACTORS if f <= min(model.shape[1:])])
    size = model.shape[1:] if factor is None else [times * side for side in small.shape[2:]]
    _check_size(len(small), n, small, size)
    missing = torch.full(
        (1, 1, *size), int(times).bit_length() - 1, dtype=torch.uint8, device="cpu"
    )
    return _drawn(model, enlarged(small, times, size), missing, times, n, **options)


def translate(model: ImageModel, given: Any, *, n: int | None = None, **options: Any) -> Tensor:
    """What a model of pairs draws for inputs of any size: an array, a file or a folder."""
    inputs: Any = paired(model, _arrays(model, given, True), any_size=True)
    size = inputs.shape[2:]
    blank = torch.from_numpy(np.zeros((1, model.shape[0], *size), model.values.dtype))
    _check_size(len(inputs), n, blank, size)
    missing = torch.full((1, 1, *size), NOTHING_KNOWN, dtype=torch.uint8, device="cpu")
    return _drawn(
        model, blank.expand(len(inputs), -1, -1, -1), missing, 1, n, given=inputs, **options
    )


def with_holes(
    model: ImageModel, images: PathLike, mask: Any
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The name, the pixels and the mask of each image at a path."""
    found = whole.each_image(images, whole.form_for(model))
    if mask is None and model.values.alpha:
        return ((name, x, x[3] == 0) for name, x in found)
    if mask is None and not (
        model.shape[0] in (1, 3) and model.values.dtype in ("uint8", "uint16")
    ):
        return ((name, x, np.zeros(x.shape[1:], bool)) for name, x in found)
    if mask is None:  # A pixel that is only partly clear has been laid on white, so it is redrawn.
        both = zip(found, whole.each_image(images, whole.RGBA, quiet=True), strict=True)
        return ((name, x, rgba[3] < 255) for (name, x), (_, rgba) in both)
    if _is_path(mask):
        partner = whole.partners(mask, whole.each_mask)
        return ((name, x, partner(name)) for name, x in found)
    masks = itertools.cycle(np.asarray(mask).reshape(-1, *np.shape(mask)[-2:]))
    return ((name, x, next(masks)) for name, x in found)


def _drawn(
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
    check_integer("seed", seed, 0, noise.MAX_KEY)
    check_integer("first", first, 0, tiles.STREAMS_OF_A_TILE // MAX_DRAWS)
    sampling = uses.sampling_of(options, has_classes=label is not None)
    inputs = paired(model, _arrays(model, given, True), any_size=True)
    if inputs is not None and inputs.shape[2:] != known.shape[2:]:
        raise RevgenError(
            f"given is {tuple(inputs.shape[2:])} pixels, and the result {tuple(known.shape[2:])}. "
            "They must be the same."
        )
    each = Conditions(model, labels_of(label, model.classes), inputs, known, missing)
    each.check_rows(count := len(known))
    pictures = each.rows(np.arange(count).repeat(n or 1))
    drawn = tiles.complete(pictures, sampling, factor, seed, first * (n or 1), batch_size)
    return drawn if n is None else drawn.unflatten(0, (count, n))


def _check_size(count: int, n: int | None, like: Tensor, size: Sequence[int]) -> None:
    check_integer("n", 1 if n is None else n, 1, MAX_DRAWS)
    if count == 0:
        raise RevgenError("There are no images to work on.")
    if (pixels := math.prod(size)) > MAX_PIXELS:
        raise RevgenError(
            f"A result would have {pixels:,} pixels, and the limit is {MAX_PIXELS:,}."
        )
    needed = COPIES_HELD * count * (n or 1) * pixels * (like.shape[1] * like.element_size() + 1)
    if needed > host_memory():
        raise RevgenError(
            f"These results need {needed / 1e9:,.1f} GB, which is more memory than this machine "
            "has. Lower n, or give fewer images at a time."
        )


def _is_path(x: Any) -> bool:
    return isinstance(x, str | os.PathLike)


def _arrays(model: ImageModel, images: Any, given: bool = False) -> Any:
    """The images, read at their own size if they are a path."""
    if not _is_path(images) or (given and model.given_space is None):
        return images
    return _stacked(x for _, x in whole.each_image(images, whole.form_for(model, given)))


def _stacked(arrays: Iterable[np.ndarray]) -> np.ndarray:
    found = list(arrays)
    if len(sizes := {x.shape for x in found}) > 1:
        raise RevgenError(f"The files have {len(sizes)} different sizes. Give one at a time.")
    return np.stack(found)
