"""A folder of samples that several commands may fill, each with its own range of image numbers.

`samples.json` holds the settings that the ranges share, and lists the ranges that are complete.
While a process draws a range, it holds a lock file that is named after the range.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from revgen.errors import RevgenError
from revgen.storage import output
from revgen.storage.output import as_path, unused_folder, write_json

RECORD = "samples.json"
BLOCK_BYTES = 4096
"""The disk space that even the smallest file takes."""
WAIT_SECONDS = 600


def choose_folder(out: str | None, parent: str) -> Path:
    """`out` if it is new, empty or a folder of samples. By default, a new name in `parent`."""
    try:
        return unused_folder(out, parent)
    except RevgenError:
        if out is None or not (as_path(out) / RECORD).exists():
            raise
        return as_path(out)


def check_room(folder: Path, indices: range) -> None:
    """Refuse a range that the disk could not hold, however well its images compress."""
    disk = shutil.disk_usage(output.nearest_existing(folder))
    if not disk.total or len(indices) * BLOCK_BYTES <= disk.free:  # Some mounts report no size.
        return
    missing = len(indices) - sum(1 for _ in folder.glob("images/[0-9]*"))
    if (needed := missing * BLOCK_BYTES) > disk.free:
        raise RevgenError(
            f"{missing:,} images need at least {needed / 1e9:,.1f} GB, and the disk of {folder} "
            f"has {disk.free / 1e9:,.1f} GB free. Lower n, or put out= on a larger disk."
        )


def locked(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """Lock the files that all the ranges share, waiting for other processes if need be."""
    return output.locked(folder, WAIT_SECONDS)


@contextlib.contextmanager
def adding(
    folder: Path, indices: range, settings: dict[str, Any], origin: dict[str, Any]
) -> Iterator[None]:
    """Refuse a range that does not belong in the folder, and record it once it has been written."""
    with locked(folder):
        busy = _being_drawn(folder)
        if is_new := not (folder / RECORD).exists():
            output.claim(folder)
        is_used = busy or _read(folder).get("ranges") != [] or any(folder.glob("images/[0-9]*"))
        if is_new or not is_used:  # Replace the settings of a command that drew no image.
            write_json(folder / RECORD, settings | {"ranges": []})
        _check(folder, indices, settings, busy)
        (own := FileLock(folder / f".{indices.start}-{indices.stop}.drawing")).acquire()
    try:
        yield
        with locked(folder):
            ranges = [
                *_read(folder)["ranges"],
                {"first": indices.start, "n": len(indices), **origin},
            ]
            first, n = min(part["first"] for part in ranges), sum(part["n"] for part in ranges)
            write_json(folder / RECORD, settings | {"first": first, "n": n, "ranges": ranges})
    finally:
        with locked(folder):
            own.release()
            Path(own.lock_file).unlink(missing_ok=True)


def _being_drawn(folder: Path) -> list[range]:
    """The ranges that running processes hold. Locks left by killed processes are removed."""
    busy = []
    for path in folder.glob(".*-*.drawing"):
        try:
            FileLock(path).acquire(blocking=False).lock.release()
            path.unlink(missing_ok=True)
        except Timeout:
            busy.append(range(*map(int, path.stem[1:].split("-"))))
    return busy


def _check(folder: Path, indices: range, settings: dict[str, Any], busy: list[range]) -> None:
    record, cure = _read(folder), "Name a new or empty folder"
    if other := [key for key, value in settings.items() if record.get(key) != value]:
        raise RevgenError(f"{folder} is not empty, and its images differ in {other[0]}. {cure}.")
    done = [range(part["first"], part["first"] + part["n"]) for part in record["ranges"]]
    for taken in (*done, *busy):
        if taken.start < indices.stop and indices.start < taken.stop:
            cause = "it already has" if taken in done else "another command is drawing"
            raise RevgenError(
                f"{folder} is not empty: {cause} images {taken.start} to {taken.stop - 1}. "
                f"{cure}, or go on with another first=."
            )


def _read(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}  # revgen did not write this file, so no settings will match.
