"""The reader for images that need no decoding: an array, a .npy file, a list or a torch Dataset."""

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from revgen.data import frames
from revgen.data.array_frames import ArrayFrame, UnusableImageError, to_dtype
from revgen.data.cache import Cache, CacheEntry, check_room
from revgen.data.duplicates import group_keys
from revgen.data.frames import Frame
from revgen.data.labels import LabelError, class_name
from revgen.data.listing import stamp
from revgen.data.pillow_frames import pixel_art_notes
from revgen.data.prepared import Pixels, evenly_spaced, image_stats
from revgen.data.spec import SURVEY_SIZE, ImageSpec, Request, choose_spec
from revgen.data.splitting import LoadedImages
from revgen.errors import RevgenError

MAX_BYTES_IN_MEMORY = 8 * 10**9
MAX_OBVIOUS_CHANNELS = 16
"""If the channel axis is ambiguous, the shorter candidate is chosen if it is at most this."""


def read_arrays(items: Any, request: Request, near_duplicates: bool = True) -> LoadedImages:
    """Prepare in memory any indexable collection of images or of (image, label) pairs.

    With `near_duplicates=False` only exact copies are grouped, which skips the search.
    """
    images = ArraySource(items, request, "the images")
    spec, notes = images.spec()
    names: list[str | None] = [None] * len(images)
    label_error = ""
    if (pixels := images.view(spec)) is None:
        pixels, classes = _allocate((len(images), *spec.shape), spec.dtype), _classes(items)
        for index, (image, label) in enumerate(images.prepared(spec)):
            pixels[index] = image
            try:
                names[index] = class_name(_as_numpy(label), classes)
            except LabelError as error:
                label_error = str(error)
    groups = (stats := image_stats(pixels))["luma_digest"]
    if near_duplicates:
        groups = group_keys(pixels, groups, np.zeros(1, int))
    loaded = images.loaded(Pixels(pixels), spec, stats, groups, notes)
    return dataclasses.replace(loaded, class_names=names, label_error=label_error)


def read_npy(path: Path, request: Request) -> LoadedImages:
    """Prepare the images of a .npy file into the disk cache, holding only one at a time."""
    images = ArraySource(load_npy(path), request, str(path))
    spec, notes = images.spec()

    def build(file: BinaryIO, _: CacheEntry | None) -> dict[str, ArrayLike]:
        check_room(file, shape := (len(images), *spec.shape), spec.dtype)
        file.writelines(image.tobytes() for image, _ in images.prepared(spec))
        return {"shape": shape, "dtype": spec.dtype}

    cache = Cache.of(path, stamp(path.name, path.stat()), request.cache)
    entry = cache.images((*spec, images.frame(images.items[0]).array.shape), build)
    return images.loaded(entry.pixels, spec, entry.index["stats"], entry.index["groups"], notes)


def load_npy(path: Path) -> np.ndarray:
    """Memory-map the array in a .npy file. Pickled objects are refused."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, EOFError, ValueError) as error:
        raise RevgenError(
            f"Cannot read {path} ({error}). Save an array of numbers with numpy.save."
        ) from error


@dataclasses.dataclass
class ArraySource:
    """A user's array, list or Dataset, validated. Error messages refer to it as `name`."""

    items: Any
    request: Request
    name: str

    def __post_init__(self) -> None:
        self.items = items = _as_numpy(self.items)
        if isinstance(items, np.ndarray) and (
            items.ndim not in (3, 4) or (items.ndim == 3 and items.shape[1] > items.shape[2] == 3)
        ):
            raise RevgenError(
                f"The array has the shape {items.shape}. Give (N, C, H, W), (N, H, W, C) or, with "
                "one channel, (N, H, W)."
            )
        is_sequence = hasattr(items, "__len__") and hasattr(items, "__getitem__")
        if not is_sequence or isinstance(items, Mapping) or len(items) == 0:
            raise RevgenError(
                f"There are no images in this {type(items).__name__}. Give a folder, an array or a "
                "Dataset with a length."
            )

    def __len__(self) -> int:
        return len(self.items)

    def spec(self) -> tuple[ImageSpec, list[str]]:
        """Choose the spec from a sample of the images. Also return any warnings for the user."""
        survey: Counter[Any] = Counter()
        looks_8_bit, has_greys = self.request.dtype is None, False
        for frame in self._sample(SURVEY_SIZE):
            survey[frames.header(frame)] += 1
            looks_8_bit = looks_8_bit and _is_8_bit_as_floats(frame)
            has_greys = has_greys or (looks_8_bit and bool(np.any(frame[0] % 1)))
        request = self.request
        if looks_8_bit and has_greys:
            request = dataclasses.replace(request, dtype="uint8")
        spec, notes = choose_spec(request, survey, can_tile=False)
        is_grey = isinstance(self.items, np.ndarray) and next(iter(survey)).channels == 1
        if is_grey and (spec.channels, spec.dtype) == (3, "uint8"):
            spec = spec._replace(channels=1)
        pictures = filter(None, map(frames.as_picture, self._sample(8)))
        return spec, notes + pixel_art_notes(pictures, spec.size)

    def frame(self, image: Any) -> Any:
        """Validate one item's image and wrap it as a `Frame`, which is safe to prepare in place."""
        if isinstance(image, Image.Image):
            return frames.upright_copy(image)
        x = _as_numpy(image)
        if np.ma.is_masked(x):
            raise RevgenError(f"Some of {self.name} are masked. Fill them in with .filled(VALUE).")
        x = np.asarray(x)
        if x.ndim not in (2, 3) or x.size == 0 or x.dtype.kind not in "biuf":
            raise RevgenError(
                f"An image is a {type(image).__name__} of shape {x.shape} and type {x.dtype}. Give "
                "a Pillow image, or an array of real numbers, (C, H, W), (H, W, C) or (H, W)."
            )
        x = x.transpose(1, 2, 0) if x.ndim == 3 and self._has_channels_first(x.shape) else x
        if x.shape[0] * x.shape[1] > frames.MAX_PIXELS:
            raise RevgenError(f"An image of {self.name} has {frames.TOO_LARGE}.")
        x = np.atleast_3d(x * np.uint8(255) if x.dtype == bool else x)
        return ArrayFrame(x, alpha=self.request.format_1 and x.shape[2] == 4)

    def prepared(self, spec: ImageSpec) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield (image, label) for each item, with the image (C, H, W) converted to `spec`."""
        for index in range(len(self)):
            image, label = _unpack(self.items[index])
            try:
                frame = self.frame(image)
                if isinstance(frame, ArrayFrame) and frame.array.shape == (
                    *spec.size,
                    spec.channels,
                ):
                    yield to_dtype(frame.array, spec).transpose(2, 0, 1), label
                else:
                    yield frames.prepare(frame, spec), label
            except UnusableImageError as error:
                raise RevgenError(
                    f"Image {index} of {self.name} cannot be used: {error}."
                ) from None

    def view(self, spec: ImageSpec) -> np.ndarray | None:
        """Return the items as (N, C, H, W) without copying, if they are integers that match `spec`.

        Otherwise return None. Floats always take the slow path, which checks them for NaN.
        """
        items = self.items
        if type(items) is not np.ndarray or items.dtype != spec.dtype or items.dtype.kind == "f":
            return None
        if items.ndim == 3:
            items = items[:, None]
        elif not self._has_channels_first(items.shape[1:]):
            items = items.transpose(0, 3, 1, 2)
        return items if items.shape[1:] == spec.shape else None

    def loaded(
        self, pixels: Pixels, spec: ImageSpec, stats: Any, groups: Any, notes: list[str]
    ) -> LoadedImages:
        """Wrap the prepared items, with no labels and none held out."""
        # Only an array's original size is known without reading every item.
        size = frames.size_of(next(self._sample(1))) if isinstance(self.items, np.ndarray) else 0
        names, held_out = [None] * len(self), np.zeros(len(self), bool)
        sizes = np.broadcast_to(size, (len(self), 2))
        return LoadedImages(pixels, spec, stats, groups, names, held_out, notes=notes, sizes=sizes)

    def _sample(self, most: int) -> Iterator[Any]:
        indices = evenly_spaced(len(self), most).tolist()
        return (self.frame(_unpack(self.items[i])[0]) for i in indices)

    def _has_channels_first(self, shape: tuple[int, ...]) -> bool:
        """Infer whether an image of this shape is (C, H, W) or (H, W, C)."""
        (first, middle, last), asked = shape, self.request.channels
        if first != last and asked in (first, last) and not self.request.format_1:
            return first == asked
        if first in (1, 3) or last in (1, 3):
            return first in (1, 3)
        if first == last or middle in (first, last):  # Two equal axes are height and width.
            return first == last or middle == last
        if min(first, last) > MAX_OBVIOUS_CHANNELS:
            raise RevgenError(
                f"Images of the shape {shape} may have {first} channels or {last}. Say which, with "
                "data.channels= (channels= in Python)."
            )
        return first < last


def _is_8_bit_as_floats(frame: Frame) -> bool:
    """Whether every value is k / 255 with k in 0..255, as after torchvision's `ToTensor`."""
    if (
        not isinstance(frame, ArrayFrame)
        or frame.array.dtype.kind != "f"
        or frame.channels not in (1, 3)
    ):
        return False
    scaled = frame.array * np.float64(255)
    tolerance = 255 * max(np.finfo(frame.array.dtype).eps, np.finfo(np.float32).eps)
    return bool((abs(scaled - np.rint(scaled).clip(0, 255)) <= tolerance * frame.array).all())


def _allocate(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if needed <= MAX_BYTES_IN_MEMORY:
        with contextlib.suppress(MemoryError):
            return np.empty(shape, dtype)
    raise RevgenError(
        f"{shape[0]:,} images of {shape[2]}x{shape[3]} pixels would take {needed / 1e9:,.1f} GB of "
        "memory. Lower data.size, or give a folder or a .npy file, which stay on disk."
    )


def _unpack(item: Any) -> tuple[Any, Any]:
    """Split an item into its image and its label, which may be None."""
    if isinstance(item, Mapping) and item.keys() & {"image", "img"}:
        return item["image" if "image" in item else "img"], item.get("label")
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _classes(items: Any) -> list[Any]:
    """Return the class names of a torchvision data set, or of the one inside a `Subset`."""
    while not hasattr(items, "classes") and hasattr(items, "dataset"):
        items = items.dataset
    return list(getattr(items, "classes", ()))


def _as_numpy(x: Any) -> Any:
    """Convert a tensor to NumPy. It is recognised by duck typing, to avoid importing torch."""
    if not (hasattr(x, "detach") and hasattr(x, "numpy")):
        return x
    return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy(force=True)
