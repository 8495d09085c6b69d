"""What every reader returns, and what is then decided alike: classes, split and channels."""

import hashlib
import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from revgen.data.image_set import ImageSet, Rows
from revgen.data.prepared import Pixels
from revgen.data.spec import ImageSpec, Request
from revgen.errors import RevgenError

HELD_OUT_BELOW = np.uint64(2**64 // 20)
"""An image is held out if the hash of its group is below this, as one in twenty are."""
FEWEST_TO_SPLIT = 10
GREY_SLACK = 3
"""Lossy formats and colour profiles leave a grey pixel's channels this many levels apart."""
DARK = 64


@dataclass(frozen=True, eq=False)
class Collection:
    """Prepared images, as a reader found them.

    Attributes:
        pixels: (N, C, H, W). 8-bit pictures that are all grey may have one channel.
        traits: What `measure` gives for them.
        groups: For each image, a hash that its near-duplicates share.
        class_names: For each image a name, or None.
        held_out: For each image, whether the source itself holds it out.
        files: For each image its path from the folder, if they came from one.
        skipped: The files that could not be read, each with the cause.
        notes: Anything else that the user should hear of.
        label_fault: Why its labels cannot be used, if they cannot.
        sizes: Each image's own (height, width), or zeros where that is not known.
        usual_height: The median of those heights in the survey of files.
    """

    pixels: Pixels
    spec: ImageSpec
    traits: np.ndarray
    groups: np.ndarray
    class_names: Sequence[str | None]
    held_out: np.ndarray
    files: Sequence[str] = ()
    skipped: Sequence[str] = ()
    notes: Sequence[str] = ()
    label_fault: str = ""
    sizes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    usual_height: float | None = None


def arrange(found: Collection, request: Request, by_content: bool) -> ImageSet:
    """Number the classes, split the images, and settle whether pictures are grey or colour.

    Images that are ordered `by_content` give the same set after their files are renamed.
    """
    if found.label_fault and request.labels and not request.format_1:
        raise RevgenError(
            f"The labels cannot be used: {found.label_fault}. Mend them, or train without classes, "
            "with data.labels=false (labels=False in Python)."
        )
    classes, labels = _number(found.class_names, found.held_out)
    digests, notes = found.traits["luma_digest"], list(found.notes)
    if request.held_out is not None:
        held_out = np.isin(digests, request.held_out)
    else:
        held_out = _split(found, digests if request.format_1 else found.groups, labels, notes)

    channels = found.spec.channels
    if channels in (1, 3) and found.spec.dtype == "uint8":
        channels = int(request.channels or _grey_or_colour(found.traits["colour"], notes))
    if (brightest := found.traits["brightest"].max()) < DARK:
        notes.append(
            f"The images are very dark: no value is above {brightest} of 255. If they are masks or "
            "counts, scale them to the whole range, or save them with 16 bits."
        )
    for note in notes:
        logging.getLogger(__name__).warning(note)

    order = np.lexsort([labels, digests]) if by_content else np.arange(len(digests))
    rows = Rows(found.pixels, channels, order, labels[order], digests[order], found.groups[order])
    parts = found.traits["luma_digest" if channels == 1 else "digest"], labels, held_out
    content = ascii((channels, rows.shape[2:], classes)).encode()
    fingerprint = hashlib.sha256(content + b"".join(x[order].tobytes() for x in parts)).hexdigest()
    return ImageSet(rows, held_out[order], classes, tuple(found.skipped), fingerprint, found.spec)


def _split(found: Collection, keys: np.ndarray, labels: np.ndarray, notes: list[str]) -> np.ndarray:
    """Which images to hold out. Those with the same key stay on one side."""
    held_out, named = np.isin(keys, keys[found.held_out]), found.held_out.sum()
    if 0 < 100 * named < len(keys) and named < FEWEST_TO_SPLIT:
        notes.append(
            f"The folders called val or test hold only {named} images, so more are held out."
        )
    elif named:
        if copies := (held_out & ~found.held_out).sum():
            notes.append(
                f"Training images that are copies of held-out ones are held out: {copies}."
            )
        return held_out
    return held_out | hold_out(keys, labels, len(np.unique(found.traits["luma_digest"])))


def hold_out(keys: np.ndarray, labels: np.ndarray, distinct: int) -> np.ndarray:
    """Which images to hold out, by the hash of their group. So many of them are `distinct`."""

    def keeping_classes(held: np.ndarray) -> np.ndarray:
        return held & ~np.isin(keys, keys[~np.isin(labels, labels[~held])])

    held = keeping_classes(keys < HELD_OUT_BELOW)
    groups, sizes = np.unique(keys, return_counts=True)
    if len(groups) >= FEWEST_TO_SPLIT:
        return held if held.any() else (keys < HELD_OUT_BELOW) | (keys == keys.min())
    if distinct >= FEWEST_TO_SPLIT:  # A few stacks or bursts, of which the smallest is enough.
        choices = (keeping_classes(keys == key) for key in groups[np.argsort(sizes, kind="stable")])
        return next((x for x in choices if 0 < 2 * x.sum() < len(x)), np.zeros_like(held))
    return held if 2 * len(np.unique(keys[held])) < len(groups) else np.zeros_like(held)


def _grey_or_colour(colours: np.ndarray, notes: list[str]) -> int:
    coloured = (colours > GREY_SLACK).sum()
    if 0 < 10 * coloured < len(colours):
        notes.append(
            f"Only {coloured:,} of {len(colours):,} images have colour. To train in grey, which is "
            "faster, set data.channels=1."
        )
    return 3 if coloured else 1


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
