"""What every reader returns, and what is then decided alike: classes, split and channels."""

import hashlib
import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from revgen.data.images import ImageSet, Rows
from revgen.data.pixels import Pixels

HELD_OUT_BELOW = np.uint64(2**64 // 20)
"""An image is held out if its digest is below this, as one in twenty are."""
FEWEST_TO_SPLIT = 10
GREY_SLACK = 3
"""Lossy formats and colour profiles leave a grey pixel's channels this many levels apart."""
DARK = 64


@dataclass(frozen=True, eq=False)
class Collection:
    """Prepared images, as a reader found them.

    Attributes:
        pixels: uint8 (N, 1 or 3, H, W).
        traits: What `measure` gives for them.
        class_names: For each image a name, or None.
        held_out: For each image, whether the source itself holds it out.
        files: For each image its path from the folder, if they came from one.
        skipped: The files that could not be read, each with the cause.
        notes: Anything else that the user should hear of.
        white: The value of white in its 16-bit files, or 0 if it has none.
    """

    pixels: Pixels
    traits: np.ndarray
    class_names: Sequence[str | None]
    held_out: np.ndarray
    files: Sequence[str] = ()
    skipped: Sequence[str] = ()
    notes: Sequence[str] = ()
    white: int = 0


def arrange(found: Collection, channels: int | None, by_content: bool) -> ImageSet:
    """Number the classes, split the images, and choose the channels unless they are given.

    Images that are ordered `by_content` give the same set after their files are renamed.
    """
    classes, labels = _number(found.class_names, found.held_out)
    keys, notes = found.traits["luma_digest"], list(found.notes)
    if 0 < 100 * (named := found.held_out.sum()) < len(keys) and named < FEWEST_TO_SPLIT:
        notes.append(
            f"The folders called val or test hold only {named} images, so more are held out."
        )
        held_out = np.isin(keys, keys[found.held_out]) | hold_out(keys, labels)
    elif named:
        held_out = np.isin(keys, keys[found.held_out])
        if copies := (held_out & ~found.held_out).sum():
            notes.append(
                f"Training images that are copies of held-out ones are held out: {copies}."
            )
    else:
        held_out = hold_out(keys, labels)

    coloured = (found.traits["colour"] > GREY_SLACK).sum()
    if channels is None and 0 < 10 * coloured < len(keys):
        notes.append(
            f"Only {coloured:,} of {len(keys):,} images have colour. To train in grey, which is "
            "faster, set data.channels=1."
        )
    if (brightest := found.traits["brightest"].max()) < DARK:
        notes.append(
            f"The images are very dark: no value is above {brightest} of 255. If they are 12-bit "
            "or 14-bit data in 16-bit files, or masks, scale them to the whole range."
        )
    for note in notes:
        logging.getLogger(__name__).warning(note)

    channels = int(channels or (3 if coloured else 1))
    order = np.lexsort([labels, keys]) if by_content else np.arange(len(keys))
    rows = Rows(found.pixels, channels, order, labels[order], keys[order])
    parts = found.traits["digest" if channels == 3 else "luma_digest"], labels, held_out
    content = ascii((channels, rows.shape[2:], classes)).encode()
    fingerprint = hashlib.sha256(content + b"".join(x[order].tobytes() for x in parts)).hexdigest()
    return ImageSet(rows, held_out[order], classes, tuple(found.skipped), fingerprint, found.white)


def hold_out(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which images to hold out, by a hash of their content, so that copies stay on one side."""
    held = keys < HELD_OUT_BELOW
    is_class_lost = ~np.isin(labels, labels[~held])
    held &= ~np.isin(keys, keys[is_class_lost])
    distinct = len(np.unique(keys))
    if distinct < FEWEST_TO_SPLIT:
        return held if 2 * len(np.unique(keys[held])) < distinct else np.zeros_like(held)
    return held if held.any() else (keys < HELD_OUT_BELOW) | (keys == keys.min())


def _number(
    names: Sequence[str | None], held_out: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes that have training images, and each image's place among them."""
    texts = {name: name and _as_typed(name) for name in set(names)}
    trained = (texts[name] for name, held in zip(names, held_out, strict=True) if not held)
    classes = sorted(set(filter(None, trained)))
    places: dict[str | None, int] = {text: place for place, text in enumerate(classes)}
    if len(classes) < 2:
        return (), np.full(len(names), -1, np.int64)
    return tuple(classes), np.fromiter((places.get(texts[name], -1) for name in names), np.int64)


def _as_typed(name: str) -> str:
    """With accents composed, which macOS stores apart, and bytes that are not text spelt out."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
