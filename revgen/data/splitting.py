"""The last step for every reader: number the classes and choose the held-out images."""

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
"""A group of near-duplicates is held out if its 64-bit key is below this, a chance of 1 in 20."""
FEWEST_TO_SPLIT = 10
GREY_TOLERANCE = 3
"""The channels of a grey pixel may differ by this much, after JPEG or a colour profile."""
DARK_BELOW = 64


@dataclass(frozen=True, eq=False)
class LoadedImages:
    """What a reader returns: prepared images in the source's order, not yet split.

    Attributes:
        pixels: (N, C, H, W). If all are 8-bit and grey, they may be stored with one channel.
        stats: Per-image hashes and colour statistics, from `image_stats`.
        groups: Per image, a key that it shares with its near-duplicates.
        class_names: Per image, the name of its class or None.
        held_out: Per image, whether the source itself holds it out, as a folder called val/ does.
        files: Per image, its path relative to the folder. Empty if the images came from an array.
        skipped: The files that could not be read, each with the reason.
        notes: Warnings for the user.
        label_error: Why the labels are unusable, or "" if they are fine.
        sizes: Each image's original (height, width), or zeros if that is unknown.
        usual_height: The median original height of the surveyed files.
    """

    pixels: Pixels
    spec: ImageSpec
    stats: np.ndarray
    groups: np.ndarray
    class_names: Sequence[str | None]
    held_out: np.ndarray
    files: Sequence[str] = ()
    skipped: Sequence[str] = ()
    notes: Sequence[str] = ()
    label_error: str = ""
    sizes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    usual_height: float | None = None


def to_image_set(loaded: LoadedImages, request: Request, by_content: bool) -> ImageSet:
    """Number the classes, split the images, and decide whether 8-bit pictures are grey or colour.

    With `by_content`, the images are sorted by the hash of their pixels, so renaming the files does
    not change the order in which training sees them.
    """
    if loaded.label_error and request.labels and not request.format_1:
        raise RevgenError(
            f"The labels cannot be used: {loaded.label_error}. Fix them, or train without classes, "
            "with data.labels=false (labels=False in Python)."
        )
    classes, labels = _number_classes(loaded.class_names, loaded.held_out)
    digests, notes = loaded.stats["luma_digest"], list(loaded.notes)
    if request.held_out is not None:
        held_out = np.isin(digests, request.held_out)
    else:
        held_out = _split(loaded, digests if request.format_1 else loaded.groups, labels, notes)

    channels = loaded.spec.channels
    if channels in (1, 3) and loaded.spec.dtype == "uint8":
        channels = int(request.channels or _grey_or_colour(loaded.stats["colour"], notes))
    if (brightest := loaded.stats["brightest"].max()) < DARK_BELOW:
        notes.append(
            f"The images are very dark: no value is above {brightest} of 255. If they are masks or "
            "counts, scale them to the whole range, or save them with 16 bits."
        )
    for note in notes:
        logging.getLogger(__name__).warning(note)

    order = np.lexsort([labels, digests]) if by_content else np.arange(len(digests))
    rows = Rows(loaded.pixels, channels, order, labels[order], digests[order], loaded.groups[order])
    parts = loaded.stats["luma_digest" if channels == 1 else "digest"], labels, held_out
    content = ascii((channels, rows.shape[2:], classes)).encode()
    fingerprint = hashlib.sha256(content + b"".join(x[order].tobytes() for x in parts)).hexdigest()
    of_source = loaded.files, loaded.held_out, loaded.spec
    return ImageSet(rows, held_out[order], classes, tuple(loaded.skipped), fingerprint, *of_source)


def _split(
    loaded: LoadedImages, keys: np.ndarray, labels: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Return the mask of held-out images. Images with the same key stay on the same side.

    The source's own split is used if it has one, unless that holds out too few images.
    """
    held_out, named = np.isin(keys, keys[loaded.held_out]), loaded.held_out.sum()
    if 0 < 100 * named < len(keys) and named < FEWEST_TO_SPLIT:
        notes.append(
            f"The folders called val or test hold only {named} images, so more are held out."
        )
    elif named:
        if copies := (held_out & ~loaded.held_out).sum():
            notes.append(
                f"Training images that are copies of held-out ones are held out too: {copies}."
            )
        return held_out
    return held_out | hold_out(keys, labels, len(np.unique(loaded.stats["luma_digest"])))


def hold_out(keys: np.ndarray, labels: np.ndarray, distinct: int) -> np.ndarray:
    """Choose about 5% of the images by their group keys, and return them as a boolean mask.

    A class that would lose all its training images keeps them. A set with ten or more distinct
    images holds out at least one group if it can, and a set with few groups keeps over half.

    Args:
        keys: Per image, the hash of its group of near-duplicates.
        labels: Per image, its class index.
        distinct: The number of distinct images.
    """

    def without_emptying_classes(held: np.ndarray) -> np.ndarray:
        return held & ~np.isin(keys, keys[~np.isin(labels, labels[~held])])

    held = without_emptying_classes(keys < HELD_OUT_BELOW)
    groups, sizes = np.unique(keys, return_counts=True)
    if len(groups) >= FEWEST_TO_SPLIT:
        return held if held.any() else (keys < HELD_OUT_BELOW) | (keys == keys.min())
    if distinct >= FEWEST_TO_SPLIT:  # A few large groups, such as stacks: hold out the smallest.
        smallest_first = groups[np.argsort(sizes, kind="stable")]
        choices = (without_emptying_classes(keys == key) for key in smallest_first)
        return next((x for x in choices if 0 < 2 * x.sum() < len(x)), np.zeros_like(held))
    return held if 2 * len(np.unique(keys[held])) < len(groups) else np.zeros_like(held)


def _grey_or_colour(colours: np.ndarray, notes: list[str]) -> int:
    coloured = (colours > GREY_TOLERANCE).sum()
    if 0 < 10 * coloured < len(colours):
        notes.append(
            f"Only {coloured:,} of {len(colours):,} images have colour. To train in grey, which is "
            "faster, set data.channels=1."
        )
    return 3 if coloured else 1


def _number_classes(
    names: Sequence[str | None], held_out: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the sorted classes that have training images, and each image's index or -1."""
    texts = {name: name and _normalised(name) for name in set(names)}
    trained = (texts[name] for name, held in zip(names, held_out, strict=True) if not held)
    classes = sorted(set(filter(None, trained)))
    indices: dict[str | None, int] = {text: index for index, text in enumerate(classes)}
    if len(classes) < 2:
        return (), np.full(len(names), -1, np.int64)
    return tuple(classes), np.fromiter((indices.get(texts[name], -1) for name in names), np.int64)


def _normalised(name: str) -> str:
    """Compose accents, which macOS stores separately, and escape bytes that are not valid text."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
