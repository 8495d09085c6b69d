"""Images that need no decoding: an array, a .npy file, a list or a torch Dataset."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from revgen.data.arrangement import Collection
from revgen.data.cache import Entry, cached, check_room
from revgen.data.images import Size, choose_size
from revgen.data.listing import stamp
from revgen.data.pictures import FLOAT_SLACK, pixel_art_notes, prepare, turn_upright
from revgen.data.pixels import Pixels, evenly, measure, with_channels
from revgen.errors import RevgenError
from revgen.storage.output import PathLike

MAX_BYTES_IN_MEMORY = 8 * 10**9


def read_arrays(items: Any, size: Size) -> Collection:
    """Prepare, in memory, anything with a length whose items are images or (image, label)."""
    items = _checked(items)
    shape = _prepared_shape(items, size)
    names: list[str | None] = [None] * len(items)
    if (pixels := _as_it_is(items, shape)) is None:
        pixels, classes = _allocate(shape), _classes(items)
        for index in range(len(items)):
            image, label = _unpack(items[index])
            pixels[index], names[index] = _pixels(image, shape), _class_name(label, classes)
    held_out, notes = np.zeros(len(items), bool), _notes(items, shape)
    return Collection(Pixels(pixels), measure(pixels), names, held_out, notes=notes)


def read_npy(path: Path, size: Size, cache: PathLike | None) -> Collection:
    """Prepare the array in a .npy file into the cache, without ever holding all of it."""

    def build(file: BinaryIO, _: Entry | None) -> dict[str, ArrayLike]:
        try:
            items = _checked(np.lib.format.open_memmap(path, "r"))
        except (OSError, EOFError, ValueError) as error:
            raise RevgenError(
                f"Cannot read {path} ({error}). Save an array of numbers with numpy.save."
            ) from error
        shape = _prepared_shape(items, size)
        check_room(file, shape)
        file.writelines(_pixels(image, shape).tobytes() for image in items)
        return {"shape": shape, "notes": _notes(items, shape)}

    pixels, facts = cached(path, size, stamp(path.name, path.stat()), build, cache)
    count, notes = len(pixels.array), facts["notes"].tolist()
    return Collection(pixels, facts["traits"], [None] * count, np.zeros(count, bool), notes=notes)


def _checked(items: Any) -> Any:
    items = _as_numpy(items)
    if isinstance(items, np.ndarray) and (
        items.ndim not in (3, 4) or (items.ndim == 3 and items.shape[1] > items.shape[2] == 3)
    ):
        raise RevgenError(
            f"The array has the shape {items.shape}. Give (N, C, H, W), (N, H, W, C) or, in grey, "
            "(N, H, W)."
        )
    is_sequence = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if not is_sequence or isinstance(items, Mapping) or len(items) == 0:
        raise RevgenError(
            f"There are no images in this {type(items).__name__}. Give a folder, an array or a "
            "Dataset with a length."
        )
    return items


def _prepared_shape(items: Any, size: Size) -> tuple[int, ...]:
    is_array = isinstance(items, np.ndarray)
    pictures = _pictures(items, range(1 if is_array else len(items)))
    target = choose_size(size, (picture.size[::-1] for picture in pictures))
    return len(items), 1 if is_array and _bytes(items[0]).shape[2] == 1 else 3, *target


def _as_it_is(items: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """A view of the items with this shape, if they need no preparing."""
    if not isinstance(items, np.ndarray) or items.dtype != np.uint8:
        return None
    if items.ndim == 3:
        items = items[:, None]
    elif not _has_channels_first(items.shape[1:]):
        items = items.transpose(0, 3, 1, 2)
    return items if items.shape == shape else None


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    needed = np.prod(shape, dtype=float)
    if needed <= MAX_BYTES_IN_MEMORY:
        with contextlib.suppress(MemoryError):
            return np.empty(shape, np.uint8)
    raise RevgenError(
        f"{shape[0]:,} images of {shape[2]}x{shape[3]} pixels would take {needed / 1e9:,.1f} GB of "
        "memory. Lower data.size, or give a folder or a .npy file, which stay on disk."
    )


def _notes(items: Any, shape: tuple[int, ...]) -> list[str]:
    return pixel_art_notes(_pictures(items, evenly(len(items), 8).tolist()), (shape[2], shape[3]))


def _unpack(item: Any) -> tuple[Any, Any]:
    """An item's image, and its label or None."""
    if isinstance(item, Mapping) and "image" in item:
        return item["image"], item.get("label")
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _classes(items: Any) -> list[Any]:
    """The names that a torchvision data set, or a Subset of one, gives to its labels."""
    while not hasattr(items, "classes") and hasattr(items, "dataset"):
        items = items.dataset
    return list(getattr(items, "classes", ()))


def _class_name(label: Any, classes: list[Any]) -> str | None:
    """None for a negative number, a fraction, a vector or a mask, which are no class."""
    label = _as_numpy(label)
    if isinstance(label, np.ndarray | np.generic) and label.size == 1:
        label = label.item()
    if isinstance(label, int | float) and label >= 0 and float(label).is_integer():
        return str(classes[int(label)] if label < len(classes) else int(label))
    return label if isinstance(label, str) else None


def _pixels(image: Any, shape: tuple[int, ...]) -> np.ndarray:
    """One image, prepared for an array of this shape."""
    _, channels, height, width = shape
    if not isinstance(image, Image.Image):
        image = _bytes(image)
        if image.shape in ((height, width, 1), (height, width, 3)):
            return with_channels(image.transpose(2, 0, 1), channels)
    try:
        return prepare(_picture(image), (height, width))[:channels]
    except ValueError as error:
        raise RevgenError(f"An image cannot be used: {error}.") from error


def _pictures(items: Any, indices: Any) -> Iterator[Image.Image]:
    for index in indices:
        image = _unpack(items[index])[0]
        yield _picture(image if isinstance(image, Image.Image) else _bytes(image))


def _picture(image: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(image, np.ndarray):
        return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    turn_upright(picture := image.copy())
    return picture


def _bytes(image: Any) -> np.ndarray:
    """uint8 (H, W, C)."""
    x = np.asarray(_as_numpy(image))
    if x.ndim == 3 and _has_channels_first(x.shape):
        x = x.transpose(1, 2, 0)
    if x.ndim not in (2, 3) or x.shape[2:] not in ((), (1,), (3,), (4,)) or x.size == 0:
        raise RevgenError(
            f"An image is a {type(image).__name__} of shape {x.shape}. Give a Pillow image, or an "
            "array (C, H, W), (H, W, C) or (H, W) with 1, 3 or 4 channels."
        )
    is_number = x.dtype.kind in "biuf"
    if x.dtype.kind in "bf" and x.min() >= -FLOAT_SLACK and x.max() <= 1 + FLOAT_SLACK:
        x = np.rint(x.astype(np.float32) * 255).astype(np.uint8)
    if x.dtype != np.uint8:
        raise RevgenError(
            f"An image is {x.dtype}{f', from {x.min()} to {x.max()}' if is_number else ''}. Give "
            "uint8, or floats from 0 to 1 with no normalisation."
        )
    return np.atleast_3d(x)


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[0] in (1, 3) or (shape[0] == 4 and shape[2] not in (1, 3))


def _as_numpy(x: Any) -> Any:
    """Tensors are known by their methods, so that reading files need not import torch."""
    if not (hasattr(x, "detach") and hasattr(x, "numpy")):
        return x
    return (x.float() if x.is_floating_point() else x).numpy(force=True)
