"""The comparison's tables and its plot."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.judge import NETWORKS

Row = dict[str, Any]
COLOURS = {"revgen": "C3", "denoiser": "C0", "diffusers": "C2"}
COLUMNS: dict[str, tuple[Callable[[Row], float], str]] = {
    "Images a second": (lambda row: row["rate"], ".0f"),
    "ResNet-18 distance": (lambda row: row["resnet18"]["frechet"], ".1f"),
    "DINOv2 distance": (lambda row: row["dinov2"]["frechet"], ".0f"),
    "ResNet-18 recall": (lambda row: row["resnet18"]["recall"], ".2f"),
    "DINOv2 recall": (lambda row: row["dinov2"]["recall"], ".2f"),
    "Copies": (lambda row: row["copies"], ".1%"),
}


def by_contender(rows: list[Row]) -> dict[tuple[str, int], list[Row]]:
    """The runs of each generator and number of passes, which differ in their seed."""
    keys = sorted({(row["name"], row["passes"]) for row in rows})
    return {key: [row for row in rows if (row["name"], row["passes"]) == key] for key in keys}


def table(floor: Row, rows: list[Row]) -> str:
    """Markdown, with the mean and the standard deviation over the seeds."""
    lines = [["Generator", "Passes", "Runs", *COLUMNS, "Tuned to"], ["---"] * (len(COLUMNS) + 4)]
    real = [format(get(floor), form) for get, form in [*COLUMNS.values()][1:-1]]
    lines.append([floor["name"], "", "", "", *real, "", ""])
    for (name, passes), runs in by_contender(rows).items():
        cells = [_cell([*map(get, runs)], form) for get, form in COLUMNS.values()]
        tuned = ", ".join(f"{key} {value}" for key, value in runs[0]["options"].items())
        lines.append([name, str(passes), str(len(runs)), *cells, tuned])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratios(floor: Row, rows: list[Row]) -> str:
    """revgen's distance at four passes over each rival's best in as much time, less the floor.

    A rival may use any number of passes up to the first that is slower than revgen.
    """
    runs = by_contender(rows)
    lines = [f"| revgen's distance over that of | {' | '.join(NETWORKS)} |", "|---|---|---|"]
    for rival in ("denoiser", "diffusers") if ("revgen", 4) in runs else ():
        ours, theirs = runs["revgen", 4], [x for (name, _), x in runs.items() if name == rival]
        allowed = theirs[: 1 + sum(_mean(x, "rate") > _mean(ours, "rate") for x in theirs)]
        if allowed:
            cells = []
            for network in NETWORKS:
                own, *others = (
                    _mean(x, network) - _mean([floor], network) for x in (ours, *allowed)
                )
                cells.append(f"{own / min(others):.2f}")
            lines.append(f"| {rival} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(floor: Row, rows: list[Row], path: Path) -> None:
    """Distance against sampling time, with a panel for each feature network."""
    figure, runs = Figure((10, 4), layout="constrained"), by_contender(rows)
    for axes, network in zip(figure.subplots(1, len(NETWORKS)), NETWORKS, strict=True):
        for name in dict.fromkeys(name for name, _ in runs):
            curve = {passes: x for (own, passes), x in runs.items() if own == name}
            points = [(1000 / _mean(x, "rate"), _mean(x, network)) for x in curve.values()]
            colour = next(COLOURS[key] for key in COLOURS if key in name)
            style = "o-" if name in COLOURS else "s--"
            axes.plot(*zip(*points, strict=True), style, color=colour, label=name)
            for passes, point in zip(curve, points, strict=True):
                axes.annotate(passes, point, (4, 4), textcoords="offset points", size=8)
        axes.axhline(floor[network]["frechet"], color="grey", linestyle=":", label=floor["name"])
        axes.set(xscale="log", xlabel="Milliseconds an image (numbers are passes)")
        axes.set(ylabel=f"Frechet distance in {network}", ylim=(0, None))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, fontsize=8
    )
    figure.savefig(path, dpi=110)


def _mean(runs: list[Row], key: str) -> float:
    """The mean rate, or the mean distance in a feature network."""
    return statistics.mean(row[key]["frechet"] if key in NETWORKS else row[key] for row in runs)


def _cell(values: list[float], form: str) -> str:
    spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{spread}"
