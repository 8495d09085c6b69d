"""The comparison's table, its ratios beside their targets, and its plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.judge import NETWORKS

Row = dict[str, Any]
COLOURS = {"revgen": "C3", "denoiser": "C0", "diffusers": "C2"}


def table(rows: list[Row]) -> str:
    """Markdown. Each network's cell has the Frechet distance, then precision and recall."""
    titles = ["Generator", "Passes", "Images a second", *NETWORKS]
    lines = [[*titles, "To training images", "Mean off by", "Classes off by", "Copies", "Tuned to"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        cells = [row["name"], _cell(row, "passes", "d"), _cell(row, "rate", ".0f")]
        cells += [
            "{frechet:.1f} ({precision:.2f}, {recall:.2f})".format(**row[n]) for n in NETWORKS
        ]
        cells.append(", ".join(f"{row[n]['to_training']:.0f}" for n in NETWORKS))
        cells += [_cell(row, "mean_gap", ".1f"), _cell(row, "class_gap", ".0%")]
        tuned = ", ".join(f"{key} {value}" for key, value in row.get("options", {}).items())
        lines.append([*cells, _cell(row, "copies", ".1%"), tuned])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def targets(floor: Row, rows: list[Row]) -> str:
    """revgen's distance over each rival's, both less the floor, wherever both have been scored."""

    def some(name: str, passes: int | None = None) -> list[Row]:
        return [row for row in rows if row["name"] == name and passes in (None, row["passes"])]

    four, two = some("revgen", 4), some("revgen", 2)
    # It may use every number of passes up to the first that is slower than revgen, guided or not.
    guided = some("guided denoiser")
    allowed = 1 + sum(row["rate"] > ours["rate"] for row in guided for ours in four)
    in_time = [row for one in guided[:allowed] for row in (one, *some("denoiser", one["passes"]))]
    contests = [
        ("diffusers at 4 passes", four, some("diffusers", 4), 0.25),
        ("diffusers at its best", four, some("diffusers"), "0.5, 20 times as fast"),
        ("the denoiser at 4 passes", four, some("denoiser", 4), 0.5),
        ("the denoiser at its best", four, some("denoiser"), 1),
        ("the denoiser, guided or not, in as much time", four, in_time, 1),
        ("the denoiser at 4 passes, with 2 of revgen's", two, some("denoiser", 4), 1),
    ]
    lines = [f"| Against | Target | {' | '.join(NETWORKS)} |", "|---|---|---|---|"]
    for title, ours, rivals, target in contests:
        if ours and rivals:
            cells = [_ratio(floor, ours[0], rivals, network) for network in NETWORKS]
            lines.append(f"| {title} | {target} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(floor: Row, rows: list[Row], path: Path) -> None:
    """Distance against sampling time, with a panel for each network."""
    figure = Figure((10, 4), layout="constrained")
    for axes, network in zip(figure.subplots(1, len(NETWORKS)), NETWORKS, strict=True):
        for name in dict.fromkeys(row["name"] for row in rows):
            curve = [row for row in rows if row["name"] == name]
            points = [(1000 / row["rate"], row[network]["frechet"]) for row in curve]
            colour = next(COLOURS[key] for key in COLOURS if key in name)
            style = "o-" if name in COLOURS else "s--"
            axes.plot(*zip(*points, strict=True), style, color=colour, label=name)
            for row, point in zip(curve, points, strict=True):
                axes.annotate(row["passes"], point, (4, 4), textcoords="offset points", size=8)
        axes.axhline(floor[network]["frechet"], color="grey", linestyle=":", label=floor["name"])
        axes.set(xscale="log", xlabel="Milliseconds an image (numbers are passes)")
        axes.set(ylabel=f"Frechet distance in {network}", ylim=(0, None))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, fontsize=8
    )
    figure.savefig(path, dpi=110)


def _cell(row: Row, key: str, form: str) -> str:
    return format(row[key], form) if key in row else ""


def _ratio(floor: Row, ours: Row, rivals: list[Row], network: str) -> str:
    """Held-out images unlike the training ones raise the floor, and a model may score below it."""
    best = min(rivals, key=lambda row: row[network]["frechet"])
    own, other = (row[network]["frechet"] - floor[network]["frechet"] for row in (ours, best))
    ratio = f"{own / other:.2f}" if min(own, other) > 0 else "no ratio"
    return f"{ratio} ({own:.0f} to {other:.0f}), {ours['rate'] / best['rate']:.1f} times as fast"
