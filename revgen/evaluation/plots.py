"""Plots of reverse steps. Figures are built directly, so no window or backend is involved."""

import io
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image

from revgen.core.chain import Chain
from revgen.core.vectors.paths import Paths
from revgen.data.pixels import evenly


def panels(rows: int, columns: int, side: float = 3.4, **options: Any) -> tuple[Figure, Any]:
    """A figure and its axes, in an array (rows, columns)."""
    figure = Figure((side * columns, 0.9 * side * rows), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def as_picture(figure: Figure) -> Image.Image:
    """The figure's pixels."""
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer)


def calibration(chain: Chain[Any], paths: Paths) -> Figure:
    """The first entries of v and x_next for up to four steps. A right step spreads v evenly."""
    shown = evenly(len(chain), 4).tolist()
    figure, (axes,) = panels(1, len(shown), sharey=True)
    for k, axis in zip(shown, axes, strict=True):
        v = torch.special.ndtr(chain[k].encode(paths.x[k + 1], paths.u[k]))
        axis.plot(paths.x[k + 1][:, 0], v[:, 0], ".", markersize=1.5)
        axis.set(xlabel=f"$x_{{{k + 1}}}$", ylabel=f"$v_{{{k + 1}}}$")
    return figure
