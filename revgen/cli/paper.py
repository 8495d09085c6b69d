"""Reproduce the paper's examples as figures and a table, in about a minute.

Usage: revgen paper [key=value ...]

Examples:
  revgen paper
  revgen paper updates=10000 out=figures
"""

import dataclasses
import functools

from revgen.cli.shared import OutputSettings
from revgen.schema import setting
from revgen.storage.output import whole_folder


@dataclasses.dataclass
class Settings(OutputSettings):
    PARENT = "paper"
    updates: int = setting(400, "Optimizer updates for each of the five learned reversals.", 1)


def run(settings: Settings) -> None:
    """Write a PNG for each part, and `table.md`."""
    folder = settings.folder()

    from tqdm import tqdm

    from revgen.systems.paper_figures import PARTS
    from revgen.training.run import learn_reversal

    learn = functools.partial(learn_reversal, max_steps=settings.updates, enable_progress_bar=False)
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
