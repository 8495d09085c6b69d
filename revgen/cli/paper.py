"""Reproduce the paper's examples as figures and a table, in about a minute.

Usage: revgen paper [key=value ...]

  updates=400         for each of the five reversals that are learned; more is closer
  out=FOLDER          new or empty; by default a new folder under paper/

Examples:
  revgen paper
  revgen paper updates=10000 out=figures
"""

import functools
from typing import Any

from revgen.errors import check_integer
from revgen.storage.output import unused_folder, whole_folder


def run(config: dict[str, Any]) -> None:
    """Write a PNG for each part, and `table.md`."""
    check_integer("updates", config["updates"], 1)
    folder = unused_folder(config["out"], "paper")

    from tqdm import tqdm

    from revgen.systems.paper_figures import PARTS
    from revgen.training.run import learn_reversal

    learn = functools.partial(
        learn_reversal, max_steps=config["updates"], enable_progress_bar=False
    )
    lines = ["| Quantity | Result |", "|---|---|"]
    with whole_folder(folder) as scratch:
        for part in tqdm(PARTS, unit="figure"):
            figure, rows = part(learn)
            figure.savefig(scratch / f"{part.__name__}.png")
            for name, value in rows.items():
                shown = f"{value:.3g}" if isinstance(value, float) else value
                lines.append(f"| {name} | {shown} |")
        table = "\n".join(lines) + "\n"
        (scratch / "table.md").write_text(table, encoding="utf-8")
    print(f"{table}\nFigures and table: {folder}\nStart with {folder / 'few_steps.png'}")
