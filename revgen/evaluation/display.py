"""Write images to lossless files, and turn them into 8-bit pictures and grids to look at."""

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
"""The two greys of the chequerboard behind transparent pixels."""
NAME_WIDTH, NAME_LENGTH = 120, 18
BYTES = Values()


def suffix_of(channels: int, values: Values) -> str:
    """The file suffix: PNG if common programs read such images back exactly, or else TIFF."""
    kinds = ("uint8", 1), ("uint8", 3), ("uint16", 1)
    return ".png" if values.alpha or (values.dtype, channels) in kinds else ".tif"


def write_image(stem: Path, image: ArrayLike, values: Values) -> None:
    """Write an image (C, H, W) atomically and losslessly, adding its `suffix_of` to `stem`."""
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
    """Write a picture atomically."""
    with whole_file(path) as scratch:
        drawn.save(scratch, "PNG")


def visible(images: ArrayLike, values: Values = BYTES) -> np.ndarray:
    """Convert images (N, C, H, W) of any type to uint8 grey or RGB, for display.

    RGBA is laid over a chequerboard. With any other number of channels, up to SHOWN_BANDS evenly
    spaced ones are shown side by side in grey.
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
    """Fill images (N, C, H, W) where the mask is true with the value that is shown as grey."""
    images = np.asarray(images)
    return np.where(mask, np.reshape(values.offset, (-1, 1, 1)).astype(images.dtype), images)


def picture(image: ArrayLike, values: Values = BYTES) -> Image.Image:
    """One image (C, H, W) as a Pillow picture."""
    pixels = visible(np.asarray(image)[None], values)[0]
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def grid_capacity(shape: tuple[int, ...]) -> int:
    """How many images of this shape a grid shows: 64, or fewer of large ones."""
    return min(8, max(1, GRID_SIDE // max(shape[1:]))) ** 2


def grid(images: ArrayLike, columns: int | None = None, values: Values = BYTES) -> Image.Image:
    """Lay out images (N, C, H, W) in a grid, by default about square. Small ones are enlarged.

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
    """A grid with these columns of `visible` images, which may differ in channels and width."""
    width = max(column.shape[-1] for column in columns)
    cells = [np.pad(x, ((0, 0),) * 3 + ((0, width - x.shape[-1]),)) for x in columns]
    rows = np.stack(np.broadcast_arrays(*cells), 1)
    return grid(rows.reshape(-1, *rows.shape[2:]), len(columns))


def named(sheet: Image.Image, names: Sequence[str]) -> Image.Image:
    """Add a name to the left of each row of a grid."""
    canvas = Image.new("RGB", (NAME_WIDTH + sheet.width, sheet.height))
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(12)
    for row, name in enumerate(names):
        text = " ".join(name.split())
        text = text if len(text) <= NAME_LENGTH else text[: NAME_LENGTH - 3] + "..."
        pen.text((4, (row + 0.5) * sheet.height / len(names)), text, "white", font, "lm")
    canvas.paste(sheet, (NAME_WIDTH, 0))
    return canvas


def stacked(sheets: Sequence[Image.Image]) -> Image.Image:
    """Stack pictures vertically, with gaps between them."""
    if len(sheets) == 1:
        return sheets[0]
    tops = np.cumsum([0, *(sheet.height + 8 for sheet in sheets)]).tolist()
    canvas = Image.new("RGB", (max(sheet.width for sheet in sheets), tops[-1] - 8))
    for sheet, top in zip(sheets, tops, strict=False):
        canvas.paste(sheet, (canvas.width - sheet.width, top))
    return canvas
