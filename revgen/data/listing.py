"""Which files a folder holds, and what their paths say about split and class."""

import array
import os
import stat
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from revgen.data.pixels import digest

HELD_OUT_NAMES = {"val", "valid", "validation", "test"}
SPLIT_NAMES = {"train", "training", "testing", *HELD_OUT_NAMES}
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
        skipped: Dead links and closed folders, each with the cause.
    """

    names: list[str]
    stamps: np.ndarray
    skipped: list[str]


def list_files(root: Path) -> Listing:
    """List all but hidden files, clutter and revgen's own output. Links are followed."""
    names, stamps, skipped = [], array.array("Q"), []
    top = root.resolve()
    waiting, visited = deque([("", top)]), set()
    while waiting:
        prefix, folder = waiting.popleft()
        if (visit := (folder, is_held_out(prefix))) in visited:
            continue
        visited.add(visit)
        try:
            entries = _entries(folder, is_root=not prefix)
        except OSError as error:
            skipped.append(complaint(prefix or ".", f"cannot be read: {error.strerror}"))
            continue
        for entry in entries:
            name, path = prefix + entry, folder / entry
            try:
                status = path.stat()
            except OSError as error:
                is_dead = not isinstance(error, PermissionError) and path.is_symlink()
                cause = "a dead link" if is_dead else f"cannot be read: {error.strerror}"
                skipped.append(complaint(name, cause))
                continue
            if stat.S_ISREG(status.st_mode):
                names.append(name)
                stamps.append(stamp(name, status))
            elif stat.S_ISDIR(status.st_mode):
                real = path.resolve()
                if real == path:
                    waiting.appendleft((f"{name}/", real))  # A folder's own name beats a link's.
                elif not (folder.is_relative_to(real) or top.is_relative_to(real)):
                    waiting.append((f"{name}/", real))
    order = np.argsort(np.array(names, object))
    return Listing([names[i] for i in order], np.array(stamps, np.uint64)[order], sorted(skipped))


def stamp(name: str, status: os.stat_result) -> int:
    """A hash that changes when the file does, even if its modification time is put back."""
    return digest(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())


def printable(text: str) -> str:
    """With line breaks, escape codes and bytes that are not text spelt out, for a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def complaint(name: str, cause: str) -> str:
    """A skipped file, in one line."""
    return printable(f"{name} ({cause})")


def is_held_out(name: str) -> bool:
    """Whether a folder on the way to this file is named as in HELD_OUT_NAMES."""
    return not HELD_OUT_NAMES.isdisjoint(name.lower().split("/")[:-1])


def splits_and_classes(names: Sequence[str]) -> tuple[np.ndarray, list[str | None]]:
    """Whether each file is held out, and its folder at the first depth where the others' differ."""
    folders = {tuple(name.split("/")[:-1]) for name in names}
    children = defaultdict(set)
    for parts in folders:
        for depth, part in enumerate(parts):
            children[parts[:depth]].add(part.lower())

    def read(parts: tuple[str, ...]) -> tuple[bool, list[str]]:
        """`train` among `bus` and `car` is a class, and `testing` is held out beside `training`."""
        held, rest = False, []
        for depth, part in enumerate(parts):
            name, siblings = part.lower(), children[parts[:depth]]
            if name not in SPLIT_NAMES or not (
                siblings <= SPLIT_NAMES or siblings & HELD_OUT_NAMES
            ):
                rest.append(part)
            elif name in HELD_OUT_NAMES or (name == "testing" and siblings & {"train", "training"}):
                held = True
        return held, rest

    meanings, depth = {"/".join(parts): read(parts) for parts in folders}, 0
    trained = [rest for held, rest in meanings.values() if not held]
    while len({rest[depth] for rest in trained if depth < len(rest)}) == 1:
        depth += 1
    each = [meanings[name.rpartition("/")[0]] for name in names]
    classes = [rest[depth] if depth < len(rest) else None for _, rest in each]
    return np.array([held for held, _ in each], bool), classes


def _entries(folder: Path, is_root: bool) -> list[str]:
    names = {path.name for path in folder.iterdir()}
    if any(marker in names and names & beside for marker, beside in OWN_OUTPUT.items()):
        names = names - OWN_PICTURES if is_root else set()
    return sorted(name for name in names if not name.startswith(".") and name not in CLUTTER)
