"""Labels as class names, from items, from rows, and from the label files beside images."""

import csv
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

LABEL_FILES = ("dataset.json", "metadata.jsonl", "metadata.csv")
LABEL_COLUMNS = ("label", "labels", "class", "category")
DECIMAL = re.compile(r"-1|[-+]?\d*\.\d+(e[-+]?\d+)?|[-+]?\d+e-\d+", re.IGNORECASE)


class LabelError(ValueError):
    """Labels are there, and cannot be used. That matters only if classes are wanted."""


def class_name(label: Any, classes: Sequence[Any] = ()) -> str | None:
    """A label's name. None, NaN, an empty text and a negative number mean no class."""
    if isinstance(label, np.ndarray | np.generic | list | tuple) and np.size(label) == 1:
        label = np.asarray(label).item()
    if label is None or isinstance(label, str):
        return label or None
    if isinstance(label, float) and np.isnan(label):
        return None
    if not isinstance(label, int | float) or not float(label).is_integer():
        kind = f"{label:g}" if isinstance(label, float) else f"a {type(label).__name__}"
        raise LabelError(f"a label is {kind}, and a class is a name or a whole number")
    return None if label < 0 else str(classes[int(label)] if label < len(classes) else int(label))


def label_column(columns: Iterable[str]) -> str | None:
    """Which of these columns holds the labels."""
    found = {column.strip().lower(): column for column in columns if isinstance(column, str)}
    return next((found[name] for name in LABEL_COLUMNS if name in found), None)


def from_files(contents: dict[str, bytes], names: Sequence[str]) -> list[str | None] | None:
    """The class of each named image by these label files, or None if they hold no labels."""
    table: dict[str, str | None] = {}
    speaking = []
    for path, content in contents.items():
        try:
            entries = _entries(posixpath.basename(path), content)
            for name, label in entries or ():
                key, given = _key(posixpath.dirname(path), name), class_name(label)
                if table.setdefault(key, given) != given:
                    raise LabelError(f"it gives {name} two labels")
        except UnicodeError as error:
            raise LabelError(f"{path} is in another encoding than UTF-8") from error
        except (ValueError, TypeError, AttributeError, csv.Error) as error:
            raise LabelError(f"in {path}, {error}") from error
        speaking += [] if entries is None else [path]
    classes = [table.get(_key("", name)) for name in names]
    if any(table.values()) and not any(classes):
        raise LabelError(f"{speaking[0]} names none of the images, but {next(iter(table))}")
    return classes if speaking else None


def _entries(kind: str, content: bytes) -> list[tuple[str, Any]] | None:
    """(file, label) for each image, or None if this file is about something else."""
    if kind == "dataset.json":  # StyleGAN's, in which null says that the folders are no classes.
        found = json.loads(content)
        labels = found.get("labels", {}) if isinstance(found, dict) else {}
        is_table = isinstance(labels, list) and all(isinstance(row, list) for row in labels)
        return list(labels or []) if labels is None or is_table else None
    text = content.decode("utf-8-sig")
    if kind == "metadata.csv":
        rows = list(_csv_rows(text))
    else:
        rows = [json.loads(line) for line in text.split("\n") if line.strip()]
    if not (column := label_column(key for row in rows for key in row)):
        return None
    if not any("file_name" in row for row in rows):
        raise LabelError("there is no column file_name beside the labels")
    labels = [row.get(column) for row in rows]
    if kind == "metadata.csv":
        labels = [float(x) if x and DECIMAL.fullmatch(x) else x for x in labels]
    return [
        (row["file_name"], x) for row, x in zip(rows, labels, strict=True) if row.get("file_name")
    ]


def _csv_rows(text: str) -> Iterator[dict[str, str]]:
    """Spreadsheets separate cells by commas, semicolons or tabs, depending on their language."""
    lines = text.lstrip().partition("\n")
    text, heading = (
        (lines[2], lines[2].partition("\n")[0]) if text[:4] == "sep=" else (text, lines[0])
    )
    reader = csv.reader(
        io.StringIO(text.lstrip(), newline=""), delimiter=max(",;\t", key=heading.count)
    )
    columns = [column.strip().lower() for column in next(reader, [])]
    for cells in reader:
        if any(cells[len(columns) :]):
            raise LabelError(f"line {reader.line_num} has more cells than there are columns")
        yield dict(zip(columns, map(str.strip, cells), strict=False))


def _key(folder: str, name: str) -> str:
    path = posixpath.normpath(posixpath.join(folder, name.replace("\\", "/")))
    return unicodedata.normalize("NFC", path)
