"""Inferring each file's split and class from the folders in its path."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from revgen.errors import RevgenError

HELD_OUT_NAMES = {"val", "valid", "validation", "test"}
TRAINING_NAMES = {"train", "training"}
SPLIT_NAMES = {"testing", *TRAINING_NAMES, *HELD_OUT_NAMES}
CONTAINER = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz)|parquet)$", re.IGNORECASE)
"""Matches the suffixes of archives and tables, which are treated as folders."""

SHARD = re.compile(r"(^|[-_. ]|shard|part|chunk|batch|data|images?)\d.*", re.IGNORECASE)
"""Matches the shard number at the end of an archive's name, as in "cats-00003"."""

Parts = tuple[str, ...]


def splits_and_classes(
    names: Sequence[str], split: str | None, are_labelled: bool, are_packed: bool
) -> tuple[np.ndarray, list[str | None]]:
    """Return a mask of the files that are held out, and each file's class or None.

    Folders that name a split, such as train/, are ignored for the class. The class is then the
    folder at the first depth where the training files' paths differ.

    Args:
        names: The files' paths.
        split: With "folders", folders such as val/ are held out, and with "content" they are
            classes. None is like "folders", but refuses a layout in which they could be either.
        are_labelled: Whether the classes come from elsewhere, such as a label file.
        are_packed: Whether the files are inside archives or tables.
    """
    folders = {
        path: _parts(path, are_packed) for path in {name.rpartition("/")[0] for name in names}
    }
    children = defaultdict(set)
    for parts in folders.values():
        for depth, part in enumerate(parts):
            children[parts[:depth]].add(part.lower())

    def parse(parts: Parts) -> tuple[bool, Parts]:
        """Return whether a folder is held out, and its path without the names of splits.

        Siblings decide: `train` beside `bus` and `car` is a class, and `testing` is held out only
        beside a training folder.
        """
        held, rest = False, []
        for depth, part in enumerate(parts):
            name, siblings = part.lower(), children[parts[:depth]]
            is_split = name in SPLIT_NAMES and (
                siblings <= SPLIT_NAMES or siblings & HELD_OUT_NAMES
            )
            if not is_split or split == "content":
                rest.append(part)
            elif name in HELD_OUT_NAMES or (name == "testing" and siblings & TRAINING_NAMES):
                held = True
        return held, tuple(rest)

    parsed, depth = {path: parse(parts) for path, parts in folders.items()}, 0
    trained = [rest for held, rest in parsed.values() if not held]
    while len({rest[depth] for rest in trained if depth < len(rest)}) == 1:
        depth += 1
    if split is None:
        _check_unambiguous(dict(children), are_labelled)
    per_file = [parsed[name.rpartition("/")[0]] for name in names]
    classes = [rest[depth] if depth < len(rest) else None for _, rest in per_file]
    return np.array([held for held, _ in per_file], bool), classes


def _parts(path: str, are_packed: bool) -> Parts:
    """Split a path into folder names, treating archives and tables as folders.

    A container whose name includes a split counts as that split's folder. Otherwise an archive
    counts as its name without the shard number, and a table is dropped.
    """

    def name(part: str) -> str:
        if (stem := CONTAINER.sub("", part)) == part or not are_packed:
            return part
        words = {"val" if word == "dev" else word for word in re.split(r"[^a-z]+", stem.lower())}
        if len(splits := words & SPLIT_NAMES) == 1:
            return splits.pop()
        return "" if part.lower().endswith(".parquet") else SHARD.sub("", stem)

    return tuple(filter(None, map(name, path.split("/"))))


def _check_unambiguous(children: dict[Parts, set[str]], are_labelled: bool) -> None:
    """Refuse a folder such as test/ beside class folders, if it could be a class or a split."""

    def inside(parent: Parts, names: set[str]) -> set[str]:
        below = (p for p in children if p[:-1] == parent and p and p[-1].lower() in names)
        return set().union(*(children[p] for p in below))

    for parent, names in sorted(children.items()):
        held, others = names & HELD_OUT_NAMES, names - SPLIT_NAMES
        if not held or not others or (are_labelled and names & TRAINING_NAMES):
            continue
        is_in_a_class = any(len(children[parent[:i]] - SPLIT_NAMES) > 1 for i in range(len(parent)))
        repeats_classes = inside(parent, held) & (others | inside(parent, TRAINING_NAMES))
        if not (is_in_a_class or repeats_classes):
            raise RevgenError(
                f"The folder {'/'.join((*parent, min(held)))!r}, beside {min(others)!r}, may be a "
                "class or the held-out images. If it is a class, add data.split=content. If it is "
                "held out, add data.split=folders."
            )
