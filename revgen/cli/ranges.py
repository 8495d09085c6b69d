"""A folder of samples, which ranges of images from one model and one seed may fill together.

`samples.json` holds the settings that the ranges share, and lists the ranges that are complete.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from revgen.errors import RevgenError
from revgen.storage.output import as_path, unused_folder, write_json

RECORD, LOCK = "samples.json", ".samples.lock"


def choose(out: str | None) -> Path:
    """`out` if it is new, empty or a folder of samples. By default, a new name."""
    if out is not None and any((as_path(out) / name).exists() for name in (LOCK, RECORD)):
        return as_path(out)
    return unused_folder(out, "samples")


def locked(folder: Path) -> FileLock:
    """Keeps other processes from changing the files that they share."""
    return FileLock(folder / LOCK)


@contextlib.contextmanager
def adding(
    folder: Path, indices: range, settings: dict[str, Any], origin: dict[str, Any]
) -> Iterator[None]:
    """Refuse a range that does not belong in the folder, and record it once it has been written."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if not (folder / RECORD).exists():
            write_json(folder / RECORD, settings | {"ranges": []})
        _check(folder, indices, settings)
    yield
    with locked(folder):
        record = _read(folder)
        ranges = [*record["ranges"], {"first": indices.start, "n": len(indices), **origin}]
        first, n = min(part["first"] for part in ranges), sum(part["n"] for part in ranges)
        write_json(folder / RECORD, settings | {"first": first, "n": n, "ranges": ranges})


def _check(folder: Path, indices: range, settings: dict[str, Any]) -> None:
    record, cure = _read(folder), "Name a new or empty folder"
    if other := [key for key, value in settings.items() if record.get(key) != value]:
        raise RevgenError(f"{folder} is not empty, and its images differ in {other[0]}. {cure}.")
    for done in record["ranges"]:
        if done["first"] < indices.stop and indices.start < done["first"] + done["n"]:
            raise RevgenError(
                f"{folder} is not empty: it already has images {done['first']} to "
                f"{done['first'] + done['n'] - 1}. {cure}, or go on with another first=."
            )


def _read(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / RECORD).read_bytes()))
    except (ValueError, TypeError):
        return {}  # Not ours, so no settings match.
