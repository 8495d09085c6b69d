"""What a caller asks of the images, and the size, channels and type that are chosen for them."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from revgen.errors import RevgenError, check_choice, check_integer
from revgen.storage.output import PathLike
from revgen.values import MAX_CHANNELS

MAX_SIDE, MAX_SIDE_TO_CROP = 1024, 4096
KEPT_AREA = 128**2
"""Images that share a size of up to so many pixels keep it."""
DEFAULT_AREA = 32**2
OWN_SIZE = (0, 0)
"""The size of a form that leaves each image its own."""
NEARLY_ALL = 0.9
MUCH_CROPPED = 0.3
SURVEYED = 101
"""How many images the defaults are chosen from."""

Size = int | tuple[int, int] | list[int] | None
"""A side, or (height, width), or None to follow the data."""


class Header(NamedTuple):
    """What one image is like before it is prepared. `channels` does not count its alpha."""

    height: int
    width: int
    channels: int
    dtype: str
    uses_alpha: bool


class ImageSpec(NamedTuple):
    """What every image of a set is turned into. The first fields are as in `Request`.

    Attributes:
        zoom: How many times an image is enlarged before it is cut into tiles, or keeps its size.
        widens: Whether 8-bit pictures belong to a set of 16 bits, or are strays.
        holes: Whether NaN may stay, as pixels to draw.
    """

    size: tuple[int, int]
    channels: int
    dtype: str
    alpha: bool
    fit: str
    white_level: int
    zoom: float = 1.0
    widens: bool = True
    holes: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        return self.channels, *self.size

    @property
    def is_picture(self) -> bool:
        """Whether the channels are grey, RGB or RGBA, and not bands of some other meaning."""
        return self.alpha or self.channels in (1, 3)


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """How to read a set of images. Whatever is None follows the images.

    Attributes:
        size, channels, fit, split, labels, crop, root, cache: The `data` keys of those names.
        dtype: The name of the pixels' type.
        alpha: Whether four channels are RGBA.
        white_level: The value in deeper files that becomes 255, if it is not their type's greatest.
            Only models of format 1 have one.
        area: About how many pixels large images are reduced to, or what gives that if it is needed.
        usual_height: For inputs that are cut into tiles, that of the images they are paired with.
        multiple: What a size that is chosen must be a multiple of.
        held_out: The digests of the images to hold out, if a run has settled them.
        format_1: Whether to read only what a run of format 1 was given, and to split it as that
            run did: the first page of each loose file, classes from folders, and exact copies.
    """

    size: Size = None
    channels: int | None = None
    fit: str | None = None
    split: str | None = None
    labels: bool = True
    crop: Size = None
    root: PathLike | None = None
    cache: PathLike | None = None
    dtype: str | None = None
    alpha: bool | None = None
    white_level: int = 0
    area: int | Callable[[], int] = DEFAULT_AREA
    usual_height: float | None = None
    multiple: int = 1
    held_out: np.ndarray | None = None
    format_1: bool = False

    def __post_init__(self) -> None:
        for key, size, most in ("size", self.size, self.most), ("crop", self.crop, MAX_SIDE):
            for side in size if isinstance(size, list | tuple) and len(size) == 2 else [size]:
                check_integer(f"data.{key}", 1 if size is None else side, 1, most)
        if self.channels is not None:
            check_integer("data.channels", self.channels, 1, MAX_CHANNELS)
        check_choice("data.fit", self.fit or "crop", ("crop", "pad", "tiles"))
        check_choice("data.labels", self.labels, (True, False))
        if self.split is not None:
            check_choice("data.split", self.split, ("folders", "content"))
        for key, value in ("data.root", self.root), ("data.cache", self.cache):
            if not isinstance(value, str | os.PathLike | None):
                raise RevgenError(f"{key}={value!r} is not possible. Give the path of a folder.")

    @property
    def most(self) -> int:
        """The longest side that images may be prepared at."""
        return MAX_SIDE if self.crop is None else MAX_SIDE_TO_CROP

    @property
    def pixels(self) -> int:
        """The value of `area`."""
        return self.area() if callable(self.area) else self.area

    @property
    def sides(self) -> tuple[int, int] | None:
        """(height, width), if a size was asked for."""
        return _sides(self.size)

    @property
    def crop_size(self) -> tuple[int, int] | None:
        """(height, width) of the crops, if there are crops."""
        return _sides(self.crop)

    def for_model(self, model: Any, given: bool = False, crops: bool = False) -> "Request":
        """The request for images that an `ImageModel` can take, or for those it is `given`.

        With `crops`, the model takes crops of them, and their size is left as it was asked for.
        """
        space = model.given_space if given else model.space
        (channels, *size), values = space.image_shape, space.image_values
        key, asked = ("crop", self.crop_size) if crops else ("size", self.sides)
        if asked not in (None, tuple(size)) or self.channels not in (None, channels):
            raise RevgenError(
                f"The model has data.{key}={as_key(size)} and data.channels={channels}, and images "
                "are prepared in that shape. Leave out those keys."
            )
        own: dict[str, Any] = {key: size, "dtype": values.dtype, "alpha": values.alpha}
        fit = self.fit or model.preparation["fit"]
        own |= {"fit": "crop" if fit == "tiles" and not crops else fit, "channels": channels}
        return dataclasses.replace(self, **own, white_level=model.preparation.get("white", 0))


def _sides(size: Size) -> tuple[int, int] | None:
    if size is None:
        return None
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return int(height), int(width)


def as_key(size: Sequence[int]) -> int | list[int]:
    """(height, width) as `data.size` takes it."""
    return size[0] if size[0] == size[1] else list(size)


def choose_spec(
    request: Request, survey: Counter[Header], can_tile: bool = True
) -> tuple[ImageSpec, list[str]]:
    """The form for images like those surveyed, and any remarks on it."""
    survey = survey or Counter([Header(32, 32, 3, "uint8", False)])  # Reading will say why.
    dtype = request.dtype or _dtype(survey)
    channels, alpha = _channels(request, survey, dtype)
    is_alike = _commonest(survey, lambda header: header[:2])[1] == 1
    fit = request.fit or ("tiles" if request.crop and not (request.size or is_alike) else "crop")
    if fit == "tiles" and not can_tile:
        raise RevgenError(
            "Only files are cut into tiles. Save the images as files, or give data.size."
        )
    size = request.sides or (_tile_size if fit == "tiles" else _size)(request, survey)
    if (window := request.crop_size) and (window[0] > size[0] or window[1] > size[1]):
        raise RevgenError(
            f"data.crop is {window[0]}x{window[1]} pixels, and the images are {size[0]}x{size[1]}. "
            "Lower data.crop, or raise data.size."
        )
    widens = _each(survey, lambda header: header.dtype == "uint8").mean() > 1 - NEARLY_ALL
    zoom = (request.usual_height or usual_height(survey)) / usual_height(survey)
    zoom = 1 if fit != "tiles" else round(zoom) if zoom >= 1 else 1 / round(1 / zoom)
    spec = ImageSpec(
        size, channels, dtype, alpha, fit, request.white_level, float(zoom), bool(widens)
    )
    slants = np.exp(abs(_each(survey, lambda h: math.log(h.height * size[1] / h.width / size[0]))))
    if spec.fit == "crop" and (cropped := 1 - (1 / slants).mean()) > MUCH_CROPPED:
        return spec, [
            f"Cropping to {size[0]}x{size[1]} removes {cropped:.0%} of the average image. To keep "
            "all of it, set data.fit=pad, or a data.size=[HEIGHT,WIDTH] in its proportions."
        ]
    return spec, []


def usual_height(survey: Counter[Header]) -> float:
    """The median height."""
    return float(np.median(_each(survey, lambda header: header.height))) if survey else 1.0


def _commonest(survey: Counter[Header], field: Callable[[Header], Hashable]) -> tuple[Any, float]:
    """A field's commonest value, and the share of the images that have it."""
    counts: Counter[Any] = Counter()
    for header, count in sorted(survey.items()):
        counts[field(header)] += count
    value, count = counts.most_common(1)[0]
    return value, count / survey.total()


def _each(survey: Counter[Header], field: Callable[[Header], float]) -> np.ndarray:
    return np.repeat([field(header) for header in survey], list(survey.values()))


def _dtype(survey: Counter[Header]) -> str:
    dtype, share = _commonest(survey, lambda header: header.dtype)
    is_mixed = share < NEARLY_ALL and {header.dtype for header in survey} == {"uint8", "uint16"}
    return "uint16" if is_mixed else dtype


def _channels(request: Request, survey: Counter[Header], dtype: str) -> tuple[int, bool]:
    """The channels to prepare, and whether they are RGBA.

    8-bit pictures are prepared in colour, because only all their pixels tell whether they are grey.
    """
    bands = _commonest(survey, lambda header: 0 if header.channels in (1, 3) else header.channels)[
        0
    ]
    asked, alpha = request.channels, request.alpha
    is_mixed = _commonest(survey, lambda header: header.dtype)[1] < NEARLY_ALL
    if alpha is None:
        is_used = _each(survey, lambda header: header.uses_alpha).mean() > 0.5
        alpha = not bands and dtype in ("uint8", "uint16") and (asked or 4 * is_used) == 4
    is_colour = any(h.channels == 3 and (h.dtype == dtype or is_mixed) for h in survey)
    channels = 4 if alpha else asked or bands or (3 if is_colour else 1)
    if channels > MAX_CHANNELS:
        raise RevgenError(
            f"The images have {channels} channels, and the limit is {MAX_CHANNELS}. Save fewer."
        )
    return 3 if (channels, dtype) == (1, "uint8") else int(channels), bool(alpha)


def _tile_size(request: Request, survey: Counter[Header]) -> tuple[int, int]:
    """Room for a crop to move in, if the smallest image has it."""
    window = request.crop_size or (math.isqrt(request.pixels),) * 2
    roomy = [max(4 * side, 128) if request.crop_size else side for side in window]
    height, width = min(h.height for h in survey), min(h.width for h in survey)
    return max(window[0], min(roomy[0], height)), max(window[1], min(roomy[1], width))


def _size(request: Request, survey: Counter[Header]) -> tuple[int, int]:
    """The images' own size if it is small and shared, or else their usual proportions."""
    own, share = _commonest(survey, lambda header: header[:2])
    is_small = request.crop or math.prod(own) <= KEPT_AREA or math.prod(own) <= request.pixels
    if share >= NEARLY_ALL and is_small and max(own) <= request.most:
        sides, multiple = own, request.multiple
    else:
        area = min(request.pixels, np.median(_each(survey, lambda h: h.height * h.width)))
        # Between the quartiles, so that portraits and landscapes in like numbers give a square.
        slopes = np.quantile(_each(survey, lambda h: math.log(h.height / h.width)), (0.25, 0.75))
        sides = math.sqrt(area) * np.exp(slopes.mean() * np.array([0.5, -0.5]))
        multiple = math.lcm(request.multiple, 4 if min(sides) >= 16 else 1)
    height, width = (min(request.most, multiple * max(1, round(side / multiple))) for side in sides)
    return height, width
