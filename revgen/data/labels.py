"""Class names from Dataset items, table rows and label files such as metadata.csv."""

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
LABEL_COLUMNS = ("label", "labels", "class", "cls", "category")
NOT_LABELS = ("file_name", "text", "caption", "prompt", "")
DECIMAL = re.compile(r"-1|[-+]?\d*[.,]\d+(e[-+]?\d+)?|[-+]?\d+e-\d+", re.IGNORECASE)


class LabelError(ValueError):
    """The labels exist but are unusable. This is reported only if the user wants classes."""


def class_name(label: Any, classes: Sequence[Any] = ()) -> str | None:
    """Turn a label into a class name. None, NaN, "" and negative numbers mean no class.

    A whole number is looked up in `classes` if that is long enough.
    """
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
    """Return the name of the column that holds the labels, if there is one."""
    found = {column.strip().lower(): column for column in columns if isinstance(column, str)}
    return next((found[name] for name in LABEL_COLUMNS if name in found), None)


def from_files(
    contents: dict[str, bytes], names: Sequence[str], notes: list[str]
) -> list[str | None] | None:
    """Look up each image's class in the label files, or return None if they contain no labels.

    Args:
        contents: The bytes of each label file, by its path.
        names: The paths of the images.
        notes: Warnings are appended to this list.
    """
    table: dict[str, str | None] = {}
    by_stem: dict[str, str | None] = {}
    labelled_by = []
    for path, content in contents.items():
        try:
            if path.endswith(".cls"):  # WebDataset: it labels the image with the same stem.
                by_stem[path[:-4]] = class_name(_parse_cell(content.decode().strip()))
                continue
            entries = _entries(path, content, notes)
            for name, label in entries or ():
                key, name_of_class = _key(posixpath.dirname(path), name), class_name(label)
                if table.setdefault(key, name_of_class) != name_of_class:
                    raise LabelError(f"it gives {name} two labels")
        except UnicodeError as error:
            raise LabelError(f"{path} is in another encoding than UTF-8") from error
        except (ValueError, TypeError, AttributeError, csv.Error) as error:
            raise LabelError(f"in {path}, {error}") from error
        labelled_by += [] if entries is None else [path]
    classes = [table.get(_key("", name), by_stem.get(name.rpartition(".")[0])) for name in names]
    if any(table.values()) and not any(classes):
        raise LabelError(
            f"{labelled_by[0]} names none of the images (its first entry is {next(iter(table))})"
        )
    return classes if labelled_by or by_stem else None


def _entries(path: str, content: bytes, notes: list[str]) -> list[tuple[str, Any]] | None:
    """Parse a label file into (image path, label) pairs, or return None if it has no labels."""
    if path.endswith(".json"):  # StyleGAN's format. "labels": null means no classes at all.
        found = json.loads(content)
        labels = found.get("labels", {}) if isinstance(found, dict) else {}
        is_table = isinstance(labels, list) and all(isinstance(row, list) for row in labels)
        return list(labels or []) if labels is None or is_table else None
    text = content.decode("utf-8-sig", "replace").replace("\0", "")
    if path.endswith(".csv"):
        columns, rows = _csv_rows(text)
    else:
        rows = iter(found := [json.loads(line) for line in text.split("\n") if line.strip()])
        columns = list(dict.fromkeys(key for row in found for key in row))
    if not (column := label_column(columns)):
        if others := [name for name in columns if name not in NOT_LABELS]:
            notes.append(f"{path} gives no classes. If {others[0]!r} holds them, call it 'label'.")
        return None
    content.decode()  # Raises unless it is UTF-8, which matters only for a file with labels.
    if "file_name" not in columns:
        raise LabelError("there is no column file_name beside the labels")
    pairs = [(row["file_name"], row.get(column)) for row in rows if row.get("file_name")]
    return [(name, _parse_cell(x) if path.endswith(".csv") else x) for name, x in pairs]


def _parse_cell(text: str | None) -> Any:
    """Keep a cell as text, so "007" stays a name, unless it is -1 or a decimal fraction."""
    return float(text.replace(",", ".")) if text and DECIMAL.fullmatch(text) else text


def _csv_rows(text: str) -> tuple[list[str], Iterator[dict[str, str]]]:
    """Return the column names and the rows. Title lines, semicolons and tabs are tolerated."""
    heading = re.search(r"(?im)^.*\bfile_name\b.*", text) or re.search(r".*", text.lstrip())
    assert heading is not None
    table = io.StringIO(heading.string[heading.start() :], newline="")
    reader = csv.reader(table, delimiter=max(",;\t", key=heading[0].count))
    columns = [column.strip().lower() for column in next(reader, [])]

    def rows() -> Iterator[dict[str, str]]:
        for cells in reader:
            if any(cells[len(columns) :]):
                raise LabelError(f"the row of {cells[0]} has more cells than there are columns")
            yield dict(zip(columns, map(str.strip, cells), strict=False))

    return columns, rows()


def _key(folder: str, name: str) -> str:
    path = posixpath.normpath(posixpath.join(folder, name.replace("\\", "/")))
    return unicodedata.normalize("NFC", path)
