"""A sweep's folder, which holds a numbered folder for each job and a table of them all."""

import contextlib
import csv
import dataclasses
import io
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from revgen.data.listing import printable
from revgen.errors import RevgenError
from revgen.storage.output import as_path, unused_folder, write_whole

TABLE = "sweep.csv"
SCORES = {"train": "held-out loss", "evaluate": "bits per dimension"}
"""The score that a command returns. Lower is better."""
COMPARED_WITHIN = (
    *("data.name", "data.path", "data.given", "data.size", "data.channels", "data.crop"),
    *("data.fit", "data.split", "model.objective", "model.repair", "model.autoencoder"),
    *("split", "label", "mask", "factor"),
)
"""Scores are comparable only between jobs that agree in these keys."""


class Score(float):
    """A score that is comparable only with those of an equal `basis`, such as the images scored."""

    basis: object

    def __new__(cls, value: float, basis: object = None) -> "Score":
        score = super().__new__(cls, value)
        score.basis = basis
        return score


@dataclasses.dataclass
class Job:
    """A row of the table.

    Attributes:
        overrides: The settings on its command line.
        peer_group: Its values of the keys in COMPARED_WITHIN.
        failure: The message that it ended with, if any.
    """

    overrides: dict[str, Any]
    peer_group: list[Any]
    folder: str
    score: float | None = None
    failure: str = ""

    @property
    def basis(self) -> str:
        """The same for all jobs whose scores are comparable."""
        return str((self.peer_group, getattr(self.score, "basis", None)))


class Sweep:
    """The jobs of one command under -m. Without `out`, their folder is a new one in `parent`."""

    def __init__(self, command: str, parent: str) -> None:
        self.score_name, self.parent = SCORES.get(command), parent
        self.folder: Path | None = None
        self.created: list[Path] = []
        self.jobs: list[Job] = []

    def place(self, out: str | None) -> str:
        """The sweep's folder: `out`, or a new name that stays the same for all the jobs."""
        if self.folder is None:
            self.folder = unused_folder(None, self.parent) if out is None else as_path(str(out))
            self.created = [x for x in (self.folder, *self.folder.parents) if not x.exists()]
        return str(self.folder)

    def add(self, config: DictConfig) -> Job:
        """Add a row for the job that Hydra is about to run."""
        state, settings = HydraConfig.get(), {}
        folder = Path(self.place(config.out))
        if (folder / TABLE).exists() and not (folder / TABLE).read_bytes().startswith(b"job,"):
            unused_folder(folder)  # Only a sweep's own table is ever replaced.
        for override in OverridesParser.create().parse_overrides(list(state.overrides.task)):
            value = OmegaConf.select(config, key := override.key_or_group)
            is_group = key in state.runtime.choices
            settings[key.replace("model.path", "model")] = override.value() if is_group else value
        if config.get("samples") is not None:  # Saved samples have no likelihood.
            self.score_name = "Frechet distance"
        resumed = config.get("resume") if config.out is None else None
        peer_group = [OmegaConf.select(config, key) for key in COMPARED_WITHIN]
        self.jobs.append(Job(settings, peer_group, resumed or str(folder / str(state.job.num))))
        return self.jobs[-1]

    def tidy(self) -> None:
        """Remove Hydra's summary, which has absolute paths, and new folders that are empty."""
        if self.folder is not None:
            with contextlib.suppress(OSError):
                (self.folder / "multirun.yaml").unlink()
                for folder in self.created:
                    folder.rmdir()

    def report(self) -> None:
        """Print and save the table. Then raise an error if any job failed."""
        failed = [job for job in self.jobs if job.failure]
        if self.folder is not None and len(failed) < len(self.jobs):
            rows = self._rows()
            print(f"\n{_aligned(rows)}")
            if len({job.basis for job in self.jobs if job.score is not None}) > 1:
                print("Only jobs with the same data, objective and task are compared.")
            write_whole(self.folder / TABLE, _as_csv(rows).encode())
            print(f"Table: {self.folder / TABLE}")
        if failed:
            causes = "\n".join(dict.fromkeys(job.failure for job in failed))
            raise RevgenError(f"{len(failed)} of {len(self.jobs)} jobs failed.\n{causes}")

    def _rows(self) -> list[list[Any]]:
        first = self.jobs[0].overrides
        keys = [k for k in first if any(job.overrides.get(k) != first[k] for job in self.jobs)]
        score = [self.score_name] if self.score_name else []
        rows: list[list[Any]] = [["job", *keys, *score, "folder", "note"]]
        for number, job in enumerate(self.jobs):
            values = [job.overrides.get(key) for key in keys] + [job.score] * len(score)
            note = "failed" if job.failure else "best" if self._is_best(job) else ""
            rows.append([number, *values, job.folder, note])
        return rows

    def _is_best(self, job: Job) -> bool:
        scores = {x.score for x in self.jobs if x.basis == job.basis} - {None}
        return len(scores) > 1 and job.score == min(cast(set[float], scores))


def _text(value: Any) -> str:
    return "" if value is None else printable(str(value))


def _aligned(rows: list[list[Any]]) -> str:
    cells = [[f"{x:.6g}" if isinstance(x, float) else _text(x) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _as_csv(rows: list[list[Any]]) -> str:
    """The table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def cell(value: Any) -> str:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return "'" * is_formula + _text(value)

    csv.writer(file := io.StringIO()).writerows(map(cell, row) for row in rows)
    return file.getvalue()
