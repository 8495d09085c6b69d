"""Matplotlib figures, built without pyplot so that no window or GUI backend is involved."""

import io
from typing import Any

from matplotlib.figure import Figure
from PIL import Image


def panels(rows: int, columns: int, side: float = 3.4, **options: Any) -> tuple[Figure, Any]:
    """Create a figure and its axes, which are always an array of shape (rows, columns)."""
    figure = Figure((side * columns, 0.9 * side * rows), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def to_pillow(figure: Figure) -> Image.Image:
    """Render a figure to a Pillow image."""
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer)
