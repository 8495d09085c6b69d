"""What the paths of a set's files say about their split and their class."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from revgen.errors import RevgenError

HELD_OUT_NAMES = {"val", "valid", "validation", "test"}
TRAINING_NAMES = {"train", "training"}
SPLIT_NAMES = {"testing", *TRAINING_NAMES, *HELD_OUT_NAMES}
CONTAINER = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz)|parquet)$", re.IGNORECASE)
"""The endings of the files that hold other files, and count as folders."""

SHARD = re.compile(r"(^|[-_. ]|shard|part|chunk|batch|data|images?)\d.*", re.IGNORECASE)

Parts = tuple[str, ...]


def splits_and_classes(
    names: Sequence[str], split: str | None, are_labelled: bool, are_packed: bool
) -> tuple[np.ndarray, list[str | None]]:
    """Whether each file is held out, and its folder at the first depth where the others' differ.

    Args:
        names: The files' paths.
        split: "folders" or "content", which says whether folders such as val/ are held out. By
            default they are, and a layout in which they may be classes is refused.
        are_labelled: Whether the classes are known by other means.
        are_packed: Whether they are in archives or tables.
    """
    folders = {
        path: _parts(path, are_packed) for path in {name.rpartition("/")[0] for name in names}
    }
    children = defaultdict(set)
    for parts in folders.values():
        for depth, part in enumerate(parts):
            children[parts[:depth]].add(part.lower())

    def read(parts: Parts) -> tuple[bool, Parts]:
        """`train` among `bus` and `car` is a class, and `testing` is held out beside `training`."""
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

    meanings, depth = {path: read(parts) for path, parts in folders.items()}, 0
    trained = [rest for held, rest in meanings.values() if not held]
    while len({rest[depth] for rest in trained if depth < len(rest)}) == 1:
        depth += 1
    if split is None:
        _check_unambiguous(dict(children), are_labelled)
    each = [meanings[name.rpartition("/")[0]] for name in names]
    classes = [rest[depth] if depth < len(rest) else None for _, rest in each]
    return np.array([held for held, _ in each], bool), classes


def _parts(path: str, are_packed: bool) -> Parts:
    """An archive or a table is named by the split in its name. Only an archive may name a class."""

    def name(part: str) -> str:
        if (stem := CONTAINER.sub("", part)) == part or not are_packed:
            return part
        words = {"val" if word == "dev" else word for word in re.split(r"[^a-z]+", stem.lower())}
        if len(splits := words & SPLIT_NAMES) == 1:
            return splits.pop()
        return "" if part.lower().endswith(".parquet") else SHARD.sub("", stem)

    return tuple(filter(None, map(name, path.split("/"))))


def _check_unambiguous(children: dict[Parts, set[str]], are_labelled: bool) -> None:
    """Refuse a folder such as test/ that stands where a class would, beside folders that are."""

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
