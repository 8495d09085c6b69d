"""Images as Pillow pictures, alone or in a grid."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from revgen.storage.output import whole_file

GRID_SIDE = 2048
SMALLEST_CELL = 56


def picture(image: ArrayLike) -> Image.Image:
    """One uint8 image (C, H, W)."""
    pixels = np.asarray(image)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def write_png(path: Path, drawn: Image.Image) -> None:
    """Write a picture whole, or not at all."""
    with whole_file(path) as scratch:
        drawn.save(scratch, "PNG")


def grid_capacity(shape: tuple[int, ...]) -> int:
    """How many images of this shape a grid shows: 64, or fewer of large ones."""
    return min(8, max(1, GRID_SIDE // max(shape))) ** 2


def grid(images: ArrayLike, columns: int | None = None) -> Image.Image:
    """uint8 images (N, C, H, W), by default in a square. Small ones are enlarged.

    torchvision's `make_grid` would add a second of imports to every `revgen sample`.
    """
    images = np.asarray(images)
    columns = columns or math.ceil(math.sqrt(len(images)))
    cells = np.pad(images, ((0, -len(images) % columns), (0, 0), (1, 1), (1, 1)))
    sheet = picture(np.block([list(cells[i : i + columns]) for i in range(0, len(cells), columns)]))
    zoom = math.ceil(SMALLEST_CELL / max(images.shape[2:]))
    return sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST)
