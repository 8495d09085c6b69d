"""Images as Pillow pictures, alone or in a grid."""

import math
from pathlib import Path

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from revgen.output import whole_file

GRID_SIDE = 2048
SMALLEST_CELL = 56


def picture(image: Tensor) -> Image.Image:
    """One uint8 image (C, H, W)."""
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())


def write_png(path: Path, drawn: Image.Image) -> None:
    """Write a picture whole, or not at all."""
    with whole_file(path) as scratch:
        drawn.save(scratch, "PNG")


def grid_capacity(shape: tuple[int, ...]) -> int:
    """How many images of this shape a grid shows: 64, or fewer of large ones."""
    return min(8, max(1, GRID_SIDE // max(shape))) ** 2


def grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """uint8 images (N, C, H, W), by default in a square. Small ones are enlarged.

    torchvision's `make_grid` would add a second of imports to every `revgen sample`.
    """
    columns = columns or math.ceil(math.sqrt(len(images)))
    cells = F.pad(images, (1, 1, 1, 1, 0, 0, 0, -len(images) % columns))
    sheet = picture(
        cells.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    )
    zoom = math.ceil(SMALLEST_CELL / max(images.shape[2:]))
    return sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST)
