"""Images as files that hold them exactly, and as pictures to look at, alone or in a grid."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from revgen.storage.output import whole_file
from revgen.values import Values

GRID_SIDE = 2048
SMALLEST_CELL = 56
SHOWN_BANDS = 8
CHECKS = (150, 200)
"""The two greys that show through clear pixels."""
NAME_WIDTH, NAME_LENGTH = 120, 18
BYTES = Values()


def suffix_of(channels: int, values: Values) -> str:
    """PNG where common programs read it back exactly, and otherwise TIFF."""
    kinds = ("uint8", 1), ("uint8", 3), ("uint16", 1)
    return ".png" if values.alpha or (values.dtype, channels) in kinds else ".tif"


def write_image(stem: Path, image: ArrayLike, values: Values) -> None:
    """Write an image (C, H, W) whole, with the suffix that suits it."""
    x = np.ascontiguousarray(np.moveaxis(np.asarray(image), 0, -1))
    channels, suffix = x.shape[2], suffix_of(x.shape[2], values)
    x = x[..., 0] if channels == 1 else x
    with whole_file(stem.with_name(stem.name + suffix)) as scratch:
        if suffix == ".tif":
            import tifffile

            is_rgb = channels == 3 and x.dtype == np.uint16
            bands = {} if channels == 1 else {"planarconfig": "contig"}
            tifffile.imwrite(scratch, x, photometric="rgb" if is_rgb else "minisblack", **bands)
        elif values.alpha and x.dtype != np.uint8:
            import imagecodecs  # Pillow has no 16-bit colour.

            scratch.write_bytes(imagecodecs.png_encode(x))
        else:
            Image.fromarray(x).save(scratch, "PNG")


def write_png(path: Path, drawn: Image.Image) -> None:
    """Write a picture whole, or not at all."""
    with whole_file(path) as scratch:
        drawn.save(scratch, "PNG")


def visible(images: ArrayLike, values: Values = BYTES) -> np.ndarray:
    """Images (N, C, H, W) as uint8 grey or RGB.

    RGBA lies on a chequerboard. Other channels stand side by side in grey, or if there are many,
    a few from all over their range do.
    """
    x = values.to_display(images)
    _, channels, height, width = x.shape
    if values.alpha:
        squares = (np.indices((height, width)) // max(2, max(height, width) // 8)).sum(0) % 2
        cover = x[:, 3:] / 255
        return np.rint(x[:, :3] * cover + np.take(CHECKS, squares) * (1 - cover)).astype(np.uint8)
    if channels in (1, 3):
        return x
    bands = np.linspace(0, channels - 1, min(channels, SHOWN_BANDS)).round().astype(int)
    return np.concatenate([x[:, band, None] for band in bands], -1)


def with_grey_holes(images: ArrayLike, mask: ArrayLike, values: Values) -> np.ndarray:
    """Images (N, C, H, W) with each channel's offset where the mask is true."""
    images = np.asarray(images)
    return np.where(mask, np.reshape(values.offset, (-1, 1, 1)).astype(images.dtype), images)


def picture(image: ArrayLike, values: Values = BYTES) -> Image.Image:
    """One image (C, H, W), to look at."""
    pixels = visible(np.asarray(image)[None], values)[0]
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def grid_capacity(shape: tuple[int, ...]) -> int:
    """How many images of this shape a grid shows: 64, or fewer of large ones."""
    return min(8, max(1, GRID_SIDE // max(shape[1:]))) ** 2


def grid(images: ArrayLike, columns: int | None = None, values: Values = BYTES) -> Image.Image:
    """Images (N, C, H, W), by default in about a square. Small ones are enlarged.

    torchvision's `make_grid` would add a second of imports to every `revgen sample`.
    """
    zoom = math.ceil(SMALLEST_CELL / max(np.shape(images)[2:]))
    cells = np.pad(visible(images, values), ((0, 0), (0, 0), (1, 1), (1, 1)))
    count, _, height, width = cells.shape
    columns = columns or min(count, math.ceil(math.sqrt(count * height / width)))
    cells = np.pad(cells, ((0, -count % columns), (0, 0), (0, 0), (0, 0)))
    sheet = picture(np.block([list(cells[i : i + columns]) for i in range(0, len(cells), columns)]))
    return sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST)


def beside(*columns: np.ndarray) -> Image.Image:
    """A row for each case, from columns of `visible` images of any channels and width."""
    width = max(column.shape[-1] for column in columns)
    cells = [np.pad(x, ((0, 0),) * 3 + ((0, width - x.shape[-1]),)) for x in columns]
    rows = np.stack(np.broadcast_arrays(*cells), 1)
    return grid(rows.reshape(-1, *rows.shape[2:]), len(columns))


def named(sheet: Image.Image, names: Sequence[str]) -> Image.Image:
    """A grid with a name to the left of each of its rows."""
    whole = Image.new("RGB", (NAME_WIDTH + sheet.width, sheet.height))
    pen, font = ImageDraw.Draw(whole), ImageFont.load_default(12)
    for row, name in enumerate(names):
        text = " ".join(name.split())
        text = text if len(text) <= NAME_LENGTH else text[: NAME_LENGTH - 3] + "..."
        pen.text((4, (row + 0.5) * sheet.height / len(names)), text, "white", font, "lm")
    whole.paste(sheet, (NAME_WIDTH, 0))
    return whole


def stacked(sheets: Sequence[Image.Image]) -> Image.Image:
    """Pictures one below the other, with a gap."""
    if len(sheets) == 1:
        return sheets[0]
    tops = np.cumsum([0, *(sheet.height + 8 for sheet in sheets)]).tolist()
    whole = Image.new("RGB", (max(sheet.width for sheet in sheets), tops[-1] - 8))
    for sheet, top in zip(sheets, tops, strict=False):
        whole.paste(sheet, (whole.width - sheet.width, top))
    return whole
