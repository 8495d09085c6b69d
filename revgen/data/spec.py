"""What the caller asks for (`Request`), and the size, channels and dtype chosen (`ImageSpec`)."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from revgen.errors import RevgenError, check_integer
from revgen.settings import DataSettings
from revgen.storage.output import PathLike
from revgen.values import MAX_CHANNELS

MAX_SIDE, MAX_SIDE_TO_CROP = 1024, 4096
KEPT_AREA = 128**2
"""Images that share one size keep it by default, if it has at most this many pixels."""
DEFAULT_AREA = 32**2
OWN_SIZE = (0, 0)
"""As `ImageSpec.size`, this means that each image keeps its original size."""
NEARLY_ALL = 0.9
MUCH_CROPPED = 0.3
SURVEY_SIZE = 101
"""The number of images that are sampled to choose the defaults."""

Size = int | tuple[int, int] | list[int] | None
"""One side of a square, or (height, width), or None to infer the size from the data."""


class Header(NamedTuple):
    """The size and dtype of an image as it is stored. `channels` does not count alpha."""

    height: int
    width: int
    channels: int
    dtype: str
    uses_alpha: bool


HEADER_DTYPE = np.dtype(list(zip(Header._fields, (int, int, int, "U16", bool), strict=True)))


class ImageSpec(NamedTuple):
    """What every image of a set is converted to. The first six fields are as in `Request`.

    Attributes:
        zoom: The factor by which an image is scaled if `fit` is "tiles" or `size` is OWN_SIZE.
        promotes_8_bit: In a 16-bit set, whether 8-bit pictures are converted or skipped as strays.
        allows_nan: Whether NaN is accepted. It then marks pixels to inpaint.
    """

    size: tuple[int, int]
    channels: int
    dtype: str
    alpha: bool
    fit: str
    white_level: int
    zoom: float = 1.0
    promotes_8_bit: bool = True
    allows_nan: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        return self.channels, *self.size

    @property
    def is_picture(self) -> bool:
        """Whether the channels are grey, RGB or RGBA, as opposed to arbitrary bands."""
        return self.alpha or self.channels in (1, 3)


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """The options for reading a set of images. A field that is None is inferred from the images.

    Attributes:
        size, channels, fit, split, labels, crop, root, cache: The `data.` settings of those names.
        dtype: The name of the pixels' NumPy dtype.
        alpha: Whether four channels mean RGBA.
        white_level: The value in a 16-bit file that maps to 255 in 8 bits, such as 4095 for 12-bit
            data. 0 stands for 65535. Only models of format 1 set it.
        area: Roughly how many pixels large images are reduced to. It may be a function, which is
            called only if the value is needed.
        usual_height: For paired inputs that are cut into tiles, the median height of their targets.
        multiple: An inferred height and width are multiples of this.
        held_out: The digests of the images to hold out, if a run has recorded its split.
        format_1: Reproduce the data and the split of a run of format 1. That release read only the
            first page of each loose file, took classes only from folders, and grouped only exact
            copies.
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
        keys = "size", "channels", "fit", "split", "labels", "crop"
        DataSettings(**{key: getattr(self, key) for key in keys})  # This checks them.
        for key, size, most in ("size", self.size, self.max_side), ("crop", self.crop, MAX_SIDE):
            for side in size if isinstance(size, list | tuple) and len(size) == 2 else [size]:
                check_integer(f"data.{key}", 1 if size is None else side, 1, most)
        for key, value in ("data.root", self.root), ("data.cache", self.cache):
            if not isinstance(value, str | os.PathLike | None):
                raise RevgenError(f"{key}={value!r} is not possible. Give the path of a folder.")

    @property
    def max_side(self) -> int:
        """The largest height or width that prepared images may have."""
        return MAX_SIDE if self.crop is None else MAX_SIDE_TO_CROP

    @property
    def pixels(self) -> int:
        """`area` as a number."""
        return self.area() if callable(self.area) else self.area

    @property
    def sides(self) -> tuple[int, int] | None:
        """`size` as (height, width), or None if it is to be inferred."""
        return _sides(self.size)

    @property
    def crop_size(self) -> tuple[int, int] | None:
        """`crop` as (height, width), or None if there is no random cropping."""
        return _sides(self.crop)

    def for_model(self, model: Any, given: bool = False, crops: bool = False) -> "Request":
        """Return this request with the size, channels and dtype that an `ImageModel` needs.

        Args:
            given: Match the inputs of a model that was trained on pairs, instead of its outputs.
            crops: The model takes random crops, so set `crop` to its size, and not `size`.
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
        fit = model.preparation["fit"]
        if fit == "tiles" and not crops:  # Unless tiles are asked for, a file gives one image.
            fit = "crop"
        own |= {"fit": self.fit or fit, "channels": channels}
        return dataclasses.replace(self, **own, white_level=model.preparation.get("white", 0))


def _sides(size: Size) -> tuple[int, int] | None:
    if size is None:
        return None
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return int(height), int(width)


def as_key(size: Sequence[int]) -> int | list[int]:
    """Write (height, width) as a value of `data.size`, which is one number for a square."""
    return size[0] if size[0] == size[1] else list(size)


def choose_spec(
    request: Request, survey: Counter[Header], can_tile: bool = True
) -> tuple[ImageSpec, list[str]]:
    """Fill in what the request leaves open from the surveyed headers. Also return any warnings."""
    # If no image was readable, any spec will do: the full read then reports why.
    survey = survey or Counter([Header(32, 32, 3, "uint8", False)])
    dtype = request.dtype or _dtype(survey)
    channels, alpha = _channels(request, survey, dtype)
    is_one_size = _most_common(survey, lambda header: header[:2])[1] == 1
    fit = request.fit or ("tiles" if request.crop and not (request.size or is_one_size) else "crop")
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
    images = _per_image(survey)
    promotes = bool((images["dtype"] == "uint8").mean() > 1 - NEARLY_ALL)
    # Tiled inputs are scaled to their targets, by a whole factor or the reciprocal of one.
    zoom = (request.usual_height or usual_height(survey)) / usual_height(survey)
    zoom = 1 if fit != "tiles" else round(zoom) if zoom >= 1 else 1 / round(1 / zoom)
    spec = ImageSpec(size, channels, dtype, alpha, fit, request.white_level, float(zoom), promotes)
    aspects = images["height"] * size[1] / images["width"] / size[0]
    if (
        spec.fit == "crop"
        and (cropped := 1 - np.minimum(aspects, 1 / aspects).mean()) > MUCH_CROPPED
    ):
        return spec, [
            f"Cropping to {size[0]}x{size[1]} removes {cropped:.0%} of the average image. To keep "
            "all of it, set data.fit=pad, or a data.size=[HEIGHT,WIDTH] in its proportions."
        ]
    return spec, []


def usual_height(survey: Counter[Header]) -> float:
    """Return the median height of the surveyed images."""
    return float(np.median(_per_image(survey)["height"])) if survey else 1.0


def _most_common(survey: Counter[Header], field: Callable[[Header], Hashable]) -> tuple[Any, float]:
    """Return a field's most common value, and the fraction of the images that have it."""
    counts: Counter[Any] = Counter()
    for header, count in sorted(survey.items()):
        counts[field(header)] += count
    value, count = counts.most_common(1)[0]
    return value, count / survey.total()


def _per_image(survey: Counter[Header]) -> np.ndarray:
    """Expand the survey to a structured array with one `Header` for each image."""
    return np.array(list(survey), HEADER_DTYPE).repeat(list(survey.values()))


def _dtype(survey: Counter[Header]) -> str:
    dtype, share = _most_common(survey, lambda header: header.dtype)
    is_mixed = share < NEARLY_ALL and {header.dtype for header in survey} == {"uint8", "uint16"}
    return "uint16" if is_mixed else dtype


def _channels(request: Request, survey: Counter[Header], dtype: str) -> tuple[int, bool]:
    """Return the number of channels to prepare, and whether they are RGBA.

    8-bit pictures are always prepared in colour, because a sample cannot show that all are grey.
    """
    bands, _ = _most_common(survey, lambda h: 0 if h.channels in (1, 3) else h.channels)
    asked, alpha = request.channels, request.alpha
    is_mixed = _most_common(survey, lambda header: header.dtype)[1] < NEARLY_ALL
    if alpha is None:
        is_used = _per_image(survey)["uses_alpha"].mean() > 0.5
        alpha = not bands and dtype in ("uint8", "uint16") and (asked or 4 * is_used) == 4
    is_colour = any(h.channels == 3 and (h.dtype == dtype or is_mixed) for h in survey)
    channels = 4 if alpha else asked or bands or (3 if is_colour else 1)
    if channels > MAX_CHANNELS:
        raise RevgenError(
            f"The images have {channels} channels, and the limit is {MAX_CHANNELS}. Save fewer."
        )
    return 3 if (channels, dtype) == (1, "uint8") else int(channels), bool(alpha)


def _tile_size(request: Request, survey: Counter[Header]) -> tuple[int, int]:
    """Choose tiles large enough for random crops to vary, but no larger than the smallest image."""
    window = request.crop_size or (math.isqrt(request.pixels),) * 2
    preferred = [max(4 * side, 128) if request.crop_size else side for side in window]
    height, width = min(h.height for h in survey), min(h.width for h in survey)
    return max(window[0], min(preferred[0], height)), max(window[1], min(preferred[1], width))


def _size(request: Request, survey: Counter[Header]) -> tuple[int, int]:
    """Keep the images' size if it is small and shared, or else keep their typical aspect ratio."""
    own, share = _most_common(survey, lambda header: header[:2])
    is_small = request.crop or math.prod(own) <= KEPT_AREA or math.prod(own) <= request.pixels
    if share >= NEARLY_ALL and is_small and max(own) <= request.max_side:
        sides, multiple = own, request.multiple
    else:
        images = _per_image(survey)
        area = min(request.pixels, np.median(images["height"] * images["width"]))
        # Average the quartiles, so that a mix of portraits and landscapes gives a square.
        log_aspects = np.quantile(np.log(images["height"] / images["width"]), (0.25, 0.75))
        sides = math.sqrt(area) * np.exp(log_aspects.mean() * np.array([0.5, -0.5]))
        multiple = math.lcm(request.multiple, 4 if min(sides) >= 16 else 1)
    height, width = (min(request.max_side, multiple * max(1, round(x / multiple))) for x in sides)
    return height, width
