"""Listing the files of a folder, and reporting those that are skipped."""

import array
import os
import stat
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from revgen.data.layout import HELD_OUT_NAMES
from revgen.data.prepared import digest

CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
REPORT = "revgen_data.json"
OUTPUT_MARKERS = {
    "run.json": {"config.yaml"},
    "samples.json": {"images"},
    "scores.json": {"calibration.png", "nearest.png"},
    "table.md": {"few_steps.png"},
    REPORT: {"grid.png"},
}
"""A folder is revgen's own output if it holds one of these files together with a companion."""
OUTPUT_PICTURES = {"previews", "grid.png", "strip.png", "chain.png"}


class Listing(NamedTuple):
    """The files of a folder and all its subfolders.

    Attributes:
        names: Sorted paths relative to the folder, with "/" as the separator.
        stamps: For each file, a hash of its name, size and timestamps.
        lengths: Each file's size in bytes.
        skipped: Dead links and unreadable folders, each with the reason.
    """

    names: list[str]
    stamps: np.ndarray
    lengths: np.ndarray
    skipped: list[str]


def list_files(root: Path) -> Listing:
    """List a folder recursively, leaving out hidden files, clutter and revgen's own output.

    Symbolic links are followed, except to a parent folder. A folder that is reachable by several
    paths is listed once for each side of the split. If `root` is a file, it is the only entry.
    """
    if not root.is_dir():
        status = root.stat()
        stamps = np.array([stamp(root.name, status)], np.uint64)
        return Listing([root.name], stamps, np.array([status.st_size]), [])
    names, numbers, skipped = [], array.array("Q"), []
    top = root.resolve()
    queue, visited = deque([("", top)]), set()
    while queue:
        prefix, folder = queue.popleft()
        if (visit := (folder, HELD_OUT_NAMES.isdisjoint(prefix.lower().split("/")))) in visited:
            continue
        visited.add(visit)
        try:
            entries = _entries(folder, is_root=not prefix)
        except OSError as error:
            skipped.append(skip_note(prefix or ".", f"cannot be read: {error.strerror}"))
            continue
        for entry in entries:
            name, path = prefix + entry.name, entry.path
            try:
                status = entry.stat()
            except OSError as error:
                is_dead = not isinstance(error, PermissionError) and entry.is_symlink()
                reason = "a dead link" if is_dead else f"cannot be read: {error.strerror}"
                skipped.append(skip_note(name, reason))
                continue
            if stat.S_ISREG(status.st_mode):
                names.append(name)
                numbers.extend((stamp(name, status), status.st_size))
            elif stat.S_ISDIR(status.st_mode):
                if (real := Path(path).resolve()) == Path(path):
                    queue.appendleft((f"{name}/", real))  # Visit real folders before links.
                elif not (folder.is_relative_to(real) or top.is_relative_to(real)):
                    queue.append((f"{name}/", real))
    order = np.argsort(np.array(names, object))
    stamps, lengths = np.array(numbers, np.uint64).reshape(-1, 2)[order].T
    return Listing([names[i] for i in order], stamps, lengths, sorted(skipped))


def stamp(name: str, status: os.stat_result) -> int:
    """Hash a file's metadata. It includes ctime, so restoring the mtime does not hide an edit."""
    return digest(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())


def printable(text: str) -> str:
    """Escape line breaks, terminal control codes and invalid bytes, so the text prints safely."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def skip_note(name: str, reason: str) -> str:
    """Format one line about a skipped file."""
    return printable(f"{name} ({reason})")


def summarise_skipped(skipped: Sequence[str], most: int = 5) -> str:
    """Say how many files were skipped, and name the first few."""
    count = f"{len(skipped):,} file{'s' * (len(skipped) > 1)}"
    return f"Skipped {count}: {'; '.join(skipped[:most])}{'; ...' * (len(skipped) > most)}"


def is_clutter(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or was made by the operating system."""
    return name.startswith(".") or name in CLUTTER


def _entries(folder: Path, is_root: bool) -> list[os.DirEntry[str]]:
    """List one folder, unless it is revgen's output. The root drops only its preview pictures."""
    entries = {entry.name: entry for entry in os.scandir(folder)}
    names = set(entries)
    if any(marker in names and names & companions for marker, companions in OUTPUT_MARKERS.items()):
        names = names - OUTPUT_PICTURES if is_root else set()
    return [entries[name] for name in sorted(names) if not is_clutter(name)]
