"""Paired data: matching each target image with its input, by file name or by row."""

import dataclasses
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from revgen.data.image_set import ImageSet
from revgen.data.listing import skip_note, summarise_skipped
from revgen.data.splitting import LoadedImages
from revgen.errors import RevgenError

ASPECT_TOLERANCE = 0.05
"""The aspect ratios of a target and its input may differ by this fraction."""


def with_inputs(
    images: ImageSet, targets: LoadedImages, input_set: ImageSet, inputs: LoadedImages
) -> ImageSet:
    """Attach each target's input. Images without a partner of the same shape are skipped.

    `images` was made from `targets`, and `input_set` from `inputs` without reordering.
    """
    matches = partners(targets.files, inputs.files, len(targets.stats), len(inputs.stats))
    spec, own, other = input_set.spec, targets.sizes, inputs.sizes[matches]
    ratios = own / np.maximum(other, 1e-9)
    if spec.fit == "tiles":
        differs = (own != np.rint(other * spec.zoom)).any(1)
    else:
        differs = np.ptp(ratios, axis=1) > ASPECT_TOLERANCE * ratios.min(1)
        differs &= own.all(1) & other.all(1)  # An unknown size is 0.
    differs &= matches >= 0
    unused = ~np.isin(np.arange(len(inputs.stats)), matches)
    skipped = [
        skip_note(side.files[i] if side.files else f"row {i}", reason)
        for side, mask, reason in (
            (targets, matches < 0, "it has no input"),
            (inputs, unused, "an input that has no target"),
            (targets, differs, "its input has other proportions, or another scale than the others"),
        )
        for i in np.flatnonzero(mask).tolist()
    ]
    matches[differs] = -1
    if matches.max() < 0:
        raise RevgenError(f"No pair can be used. {summarise_skipped(skipped)}")
    if spec.fit != "tiles" and other.all():  # Record how much the inputs were resized.
        spec = spec._replace(zoom=float(np.median((spec.size / other[matches >= 0]).max(1))))
    images = images.where(matches[images.rows.indices] >= 0)
    given = input_set.rows.where(matches[images.rows.indices])
    content = images.fingerprint.encode() + inputs.stats["digest"][given.indices].tobytes()
    return dataclasses.replace(
        images,
        rows=dataclasses.replace(images.rows, given=given),
        skipped=(*skipped, *images.skipped, *input_set.skipped),
        fingerprint=hashlib.sha256(content).hexdigest(),
        given_spec=spec,
    )


def partners(
    names: Sequence[str], others: Sequence[str], count: int, other_count: int
) -> np.ndarray:
    """Return, for each of `count` images, the index of its partner among the others, or -1.

    Files are matched by path, ignoring suffixes and any parent folders that a whole side shares.
    Arrays, which have no names, are matched by row, and so are the pages of two single files.
    """
    keys, other_keys = (index_by_key(_without_common_folder(side)) for side in (names, others))
    if (matches := np.array([other_keys.get(key, -1) for key in keys], int)).max(initial=-1) >= 0:
        return matches
    if all(len({name.rpartition("#")[0] or name for name in each}) > 1 for each in (names, others)):
        raise RevgenError(
            f"No two files have the same name: the first are {names[0]!r} and {others[0]!r}. Give "
            "each pair the same name in both folders."
        )
    if count != other_count:
        raise RevgenError(
            f"There are {count:,} images and {other_count:,} partners, which are matched by row. "
            "Give as many of each."
        )
    return np.arange(count)


def index_by_key(names: Sequence[str]) -> dict[str, int]:
    """Map each name's `pairing_key` to its index, and refuse two names with the same key."""
    indices: dict[str, int] = {}
    for index, key in enumerate(map(pairing_key, names)):
        if indices.setdefault(key, index) != index:
            raise RevgenError(
                f"Two files are called {key!r}, apart from their suffixes. Remove one."
            )
    return indices


def pairing_key(name: str) -> str:
    """Return a path without its suffix, keeping any page number: "a.tif#2" gives "a#2"."""
    return unicodedata.normalize("NFC", re.sub(r"\.\w+(#\d+)?$", r"\1", name))


def _without_common_folder(names: Sequence[str]) -> list[str]:
    folders = zip(*(name.split("/")[:-1] for name in names), strict=False)
    depth = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, folders)))
    return [name.split("/", depth)[-1] for name in names]
