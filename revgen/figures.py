"""Matplotlib figures. They are built directly, so no window or backend is involved."""

import io
from typing import Any

from matplotlib.figure import Figure
from PIL import Image


def panels(rows: int, columns: int, side: float = 3.4, **options: Any) -> tuple[Figure, Any]:
    """A figure and its axes, in an array (rows, columns)."""
    figure = Figure((side * columns, 0.9 * side * rows), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def to_pillow(figure: Figure) -> Image.Image:
    """The figure's pixels."""
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer)
