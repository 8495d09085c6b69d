"""`metrics.csv`, which a resumed run continues. Lightning's CSVLogger would delete it."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from revgen.storage.output import write_whole


class MetricsFile(Logger):
    """Appends a row for each call. Rows that a crash left, from `first_update` on, are dropped."""

    name, version = "metrics", ""

    def __init__(self, path: Path, first_update: int) -> None:
        super().__init__()
        self.path, self.columns = path, ["step"]
        self._rewrite(row for row in self._rows() if int(row["step"]) < first_update)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if new := sorted(metrics.keys() - self.columns):
            self.columns += new
            self._rewrite(self._rows())
        with self.path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self.columns).writerow({**metrics, "step": step})

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        pass

    def _rows(self) -> list[dict[str, str]]:
        text = self.path.read_text("utf-8-sig", "replace") if self.path.exists() else ""
        reader = csv.DictReader(text.replace("\0", "").split("\n")[:-1])  # Drop a partial line.
        self.columns = list(dict.fromkeys([*(reader.fieldnames or ()), *self.columns]))
        return [row for row in reader if None not in row and (row.get("step") or "").isdecimal()]

    def _rewrite(self, rows: Iterable[dict[str, str]]) -> None:
        writer = csv.DictWriter(text := io.StringIO(), self.columns)
        writer.writeheader()
        writer.writerows(rows)
        write_whole(self.path, text.getvalue().encode())
