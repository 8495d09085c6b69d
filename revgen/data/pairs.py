"""Pairs of images: each target with the input that has its name, or that is in its row."""

import dataclasses
import hashlib
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from revgen.data.image_set import ImageSet
from revgen.data.listing import complaint, summarise_skipped
from revgen.data.splitting import Collection
from revgen.errors import RevgenError

SLACK = 0.05
"""How far the proportions of a pair's two images may differ."""


def with_inputs(
    images: ImageSet, targets: Collection, inputs: ImageSet, found: Collection
) -> ImageSet:
    """The images that have an input, each with it. Files that lack a partner count as skipped.

    `targets` and `found` are what the two sets were made from. `inputs` is in its source's order.
    """
    places = partners(targets.files, found.files, len(targets.traits), len(found.traits))
    lone = [
        complaint(targets.files[i], "it has no input") for i in np.flatnonzero(places < 0).tolist()
    ]
    unused = np.setdiff1d(np.arange(len(found.traits)), places)
    lone += [complaint(found.files[i], "an input that has no target") for i in unused.tolist()]
    own, other = targets.sizes, found.sizes[places]
    ratios = own / np.maximum(other, 1e-9)
    if inputs.spec.fit == "tiles":
        is_unlike = (own != np.rint(other * inputs.spec.zoom)).any(1)
    else:
        is_unlike = own.all(1) & other.all(1) & (np.ptp(ratios, axis=1) > SLACK * ratios.min(1))
    is_unlike &= places >= 0
    cause = "its input has other proportions, or another scale than the others"
    lone += [complaint(_name(targets, i), cause) for i in np.flatnonzero(is_unlike).tolist()]
    places[is_unlike] = -1
    if places.max() < 0:
        raise RevgenError(f"No pair can be used. {summarise_skipped(lone)}")
    zoom = inputs.spec.zoom
    if inputs.spec.fit != "tiles" and other.all():
        zoom = float(np.median((inputs.spec.size / other[places >= 0]).max(1)))
    images = images.where(places[images.rows.indices] >= 0)
    given = inputs.rows.where(places[images.rows.indices])
    content = images.fingerprint.encode() + found.traits["digest"][given.indices].tobytes()
    return dataclasses.replace(
        images,
        rows=dataclasses.replace(images.rows, given=given),
        skipped=(*lone, *images.skipped, *inputs.skipped),
        fingerprint=hashlib.sha256(content).hexdigest(),
        given_spec=inputs.spec._replace(zoom=zoom),
    )


def partners(
    names: Sequence[str], others: Sequence[str], count: int, other_count: int
) -> np.ndarray:
    """For each of `count` images, the place of its partner among the others, or -1.

    Names match whatever their suffixes. Arrays have no names, and match by row, as do two stacks.
    """
    keys, other_keys = _keys(names), _keys(others)
    places = {key: place for place, key in enumerate(other_keys)}
    for listed in keys, other_keys:
        for twice in (key for key, times in Counter(listed).items() if times > 1):
            raise RevgenError(
                f"Two files are called {twice!r}, but for their suffixes. Remove one."
            )
    if (found := np.array([places.get(key, -1) for key in keys], int)).max(initial=-1) >= 0:
        return found
    if all(len({name.rpartition("#")[0] or name for name in each}) > 1 for each in (names, others)):
        raise RevgenError(
            f"No two files have the same name, as {names[0]!r} and {others[0]!r} do not. Give each "
            "pair one name in both folders."
        )
    if count != other_count:
        raise RevgenError(
            f"There are {count:,} images and {other_count:,} partners, which are matched by row. "
            "Give as many of each."
        )
    return np.arange(count)


def _name(found: Collection, place: int) -> str:
    return found.files[place] if found.files else f"row {place}"


def key_of(name: str) -> str:
    """What partners' paths share: all but their suffixes."""
    return unicodedata.normalize("NFC", re.sub(r"\.\w+(#\d+)?$", r"\1", name))


def _keys(names: Sequence[str]) -> list[str]:
    """The `key_of` each path, without the folders that all of them lie in."""
    start = posixpath.commonprefix(list(names)).rfind("/") + 1
    return [key_of(name[start:]) for name in names]
