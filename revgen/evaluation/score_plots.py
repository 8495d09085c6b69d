"""Plots of the scores. They hold no text from the user, which Matplotlib might read as maths."""

import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from revgen.data.prepared import evenly_spaced
from revgen.evaluation.display import picture
from revgen.evaluation.memorisation import COPY
from revgen.figures import panels

ALARM = "firebrick"
MOST_LABELS = 10


def bits(scores: dict[str, Any]) -> Figure:
    """Plot each block's share of the bound on the bits per dimension."""
    figure, ((axis,),) = panels(1, 1, side=5)
    found = scores["bits_per_dim"]
    bars = axis.barh(_blocks(axis, scores["blocks"]), found["by_block"])
    if len(bars) <= MOST_LABELS:
        axis.bar_label(bars, fmt="%.3f", padding=3)
    axis.margins(x=0.15)
    axis.set(title=f"The bound of {found['bound']:.3f}, by step", xlabel="bits per dimension")
    return figure


def calibration(scores: dict[str, Any]) -> Figure:
    """Plot v's histograms, its distance from uniform by step and scale, and its correlations."""
    figure, ((histograms, scales), (state, within)) = panels(2, 2, side=4.8)
    found, names = scores["calibration"], scores["blocks"]

    for i in evenly_spaced(len(names), MOST_LABELS):
        density, colour = found["histogram"][i], colormaps["viridis"](0.9 * i / (len(names) - 1))
        edges = np.linspace(0, 1, len(density) + 1)
        histograms.stairs(density, edges, baseline=None, color=colour, lw=1.5, label=names[i])
    histograms.set(xlabel="v", ylabel="density", xlim=(0, 1))
    histograms.set_ylim(0, max(2, 1.1 * np.max(found["histogram"])))
    histograms.legend(fontsize="small", ncols=2)
    _title(histograms, "v should be flat", scores, "kolmogorov")

    distances = np.column_stack([found["kolmogorov"], found["kolmogorov_by_scale"]])
    scales.imshow(distances, cmap="Reds", vmin=0, vmax=0.15, aspect="auto")
    scales.axvline(0.5, color="black")
    scales.set_xticks(range(distances.shape[1]), ["all", *found["scales"]], fontsize="small")
    scales.set_xlabel("scale, finest first")
    _blocks(scales, names)
    for (row, column), value in np.ndenumerate(distances) if len(names) <= MOST_LABELS else ():
        ink = "white" if value > 0.09 else "black"
        scales.text(column, row, f"{value:.3f}", ha="center", va="center", size=8, color=ink)
    _title(scales, "Distance from uniform", scores, "kolmogorov_by_scale")

    state.barh(_blocks(state, names), found["dependence_on_state"])
    state.vlines(found["dependence_limit"], -0.5, len(names) - 1.5, "k", "dashed", label="limit")
    state.legend(fontsize="small", loc="upper right")
    _title(state, "Dependence of v on x'", scores, "dependence_on_state")
    rows = _blocks(within, names)
    for shift, (name, values) in enumerate(found["dependence_within_groups"].items()):
        within.barh(rows + 0.4 * shift - 0.2, values, 0.4, label=name)
    within.legend(fontsize="small")
    within.set_title("Dependence left within a group")
    for axis in (state, within):
        axis.set(xlabel="correlation", xlim=(0, max(0.2, axis.get_xlim()[1])))
        axis.locator_params("x", nbins=5)
    return figure


def nearest(scores: dict[str, Any], pairs: np.ndarray) -> Figure:
    """Show each sample beside its nearest training image. `pairs` is uint8 (N, 2, C, H, W)."""
    found, rows = scores["memorisation"], math.ceil(len(pairs) / 4)
    figure = Figure((9, 0.6 + 1.3 * rows), 110, layout="constrained")
    axis, (height, width) = figure.add_subplot(), pairs.shape[-2:]
    for i, (pair, ratio) in enumerate(zip(pairs, found["shown_ratios"], strict=True)):
        x, y = 2.2 * (i % 4), -1.3 * (i // 4)
        for left, image in zip((x, x + 1.02), pair, strict=True):
            extent = (left, left + 1, y - 1, y)
            axis.imshow(picture(image).convert("RGB"), extent=extent, interpolation="nearest")
        colour = ALARM if ratio < COPY else "k"
        axis.text(x + 1, y, f"ratio {ratio:.2f}", ha="center", va="bottom", color=colour)
    axis.set(xlim=(-0.1, 8.7), ylim=(0.25 - 1.3 * rows, 0.25), aspect=height / width)
    axis.set_axis_off()
    figure.suptitle(
        f"The closest of {found['samples']} samples (left), each beside its nearest training "
        f"image (right)\n{found['copies']:.1%} of samples have a ratio below {COPY}",
        color=ALARM if "memorisation" in scores["warnings"] else "black",
    )
    return figure


def _blocks(axis: Axes, names: list[str]) -> np.ndarray:
    """Label the y axis with the blocks' names, and return their positions on it."""
    labelled = evenly_spaced(len(names), MOST_LABELS)
    axis.set_yticks(labelled, [names[i] for i in labelled])
    axis.set_ylim(len(names) - 0.5, -0.5)
    return np.arange(len(names))


def _title(axis: Axes, text: str, scores: dict[str, Any], key: str) -> None:
    if key in scores["warnings"]:
        axis.set_title(f"{text}: FAILED", color=ALARM, weight="bold")
    else:
        axis.set_title(f"{text}: passed")
