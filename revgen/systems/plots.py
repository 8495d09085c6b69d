"""Plots of reverse steps."""

from typing import Any

import torch
from matplotlib.figure import Figure

from revgen.core.chain import Chain
from revgen.figures import panels
from revgen.systems.simulation import Paths


def calibration(chain: Chain[Any], paths: Paths) -> Figure:
    """Plot v against x_next (first entries) for up to four steps. v should look uniform."""
    shown = torch.linspace(0, len(chain) - 1, min(4, len(chain))).round().int().tolist()
    figure, (axes,) = panels(1, len(shown), sharey=True)
    for k, axis in zip(shown, axes, strict=True):
        v = torch.special.ndtr(chain[k].encode(paths.x[k + 1], paths.u[k]))
        axis.plot(paths.x[k + 1][:, 0], v[:, 0], ".", markersize=1.5)
        axis.set(xlabel=f"$x_{{{k + 1}}}$", ylabel=f"$v_{{{k + 1}}}$")
    return figure
