"""Which files a folder holds."""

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
OWN_OUTPUT = {
    "run.json": {"config.yaml"},
    "samples.json": {"images"},
    "scores.json": {"calibration.png"},
    "table.md": {"few_steps.png"},
    REPORT: {"grid.png"},
}
"""A folder is revgen's own if it holds one of these files beside one of that file's companions."""
OWN_PICTURES = {"previews", "grid.png", "strip.png", "chain.png"}


class Listing(NamedTuple):
    """The files of a folder, at any depth.

    Attributes:
        names: Paths from the folder, joined by "/" and sorted.
        stamps: For each file, a hash of its name, length and times, which any edit changes.
        lengths: Of each file, in bytes.
        skipped: Dead links and closed folders, each with the cause.
    """

    names: list[str]
    stamps: np.ndarray
    lengths: np.ndarray
    skipped: list[str]


def list_files(root: Path) -> Listing:
    """List all but hidden files, clutter and revgen's own output. Links are followed.

    A file stands for a folder that holds nothing else.
    """
    if not root.is_dir():
        status = root.stat()
        stamps = np.array([stamp(root.name, status)], np.uint64)
        return Listing([root.name], stamps, np.array([status.st_size]), [])
    names, facts, skipped = [], array.array("Q"), []
    top = root.resolve()
    waiting, visited = deque([("", top)]), set()
    while waiting:
        prefix, folder = waiting.popleft()
        if (visit := (folder, HELD_OUT_NAMES.isdisjoint(prefix.lower().split("/")))) in visited:
            continue
        visited.add(visit)
        try:
            entries = _entries(folder, is_root=not prefix)
        except OSError as error:
            skipped.append(complaint(prefix or ".", f"cannot be read: {error.strerror}"))
            continue
        for entry in entries:
            name, path = prefix + entry.name, entry.path
            try:
                status = entry.stat()
            except OSError as error:
                is_dead = not isinstance(error, PermissionError) and entry.is_symlink()
                cause = "a dead link" if is_dead else f"cannot be read: {error.strerror}"
                skipped.append(complaint(name, cause))
                continue
            if stat.S_ISREG(status.st_mode):
                names.append(name)
                facts.extend((stamp(name, status), status.st_size))
            elif stat.S_ISDIR(status.st_mode):
                if (real := Path(path).resolve()) == Path(path):
                    waiting.appendleft((f"{name}/", real))  # A folder's own name beats a link's.
                elif not (folder.is_relative_to(real) or top.is_relative_to(real)):
                    waiting.append((f"{name}/", real))
    order = np.argsort(np.array(names, object))
    stamps, lengths = np.array(facts, np.uint64).reshape(-1, 2)[order].T
    return Listing([names[i] for i in order], stamps, lengths, sorted(skipped))


def stamp(name: str, status: os.stat_result) -> int:
    """A hash that changes when the file does, even if its modification time is put back."""
    return digest(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())


def printable(text: str) -> str:
    """With line breaks, escape codes and bytes that are not text spelt out, for a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def complaint(name: str, cause: str) -> str:
    """A skipped file, in one line."""
    return printable(f"{name} ({cause})")


def summarise_skipped(skipped: Sequence[str], most: int = 5) -> str:
    """How many files were skipped, and the first few."""
    count = f"{len(skipped):,} file{'s' * (len(skipped) > 1)}"
    return f"Skipped {count}: {'; '.join(skipped[:most])}{'; ...' * (len(skipped) > most)}"


def is_clutter(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or belongs to the operating system."""
    return name.startswith(".") or name in CLUTTER


def _entries(folder: Path, is_root: bool) -> list[os.DirEntry[str]]:
    entries = {entry.name: entry for entry in os.scandir(folder)}
    names = set(entries)
    if any(marker in names and names & beside for marker, beside in OWN_OUTPUT.items()):
        names = names - OWN_PICTURES if is_root else set()
    return [entries[name] for name in sorted(names) if not is_clutter(name)]
