"""Finding near-duplicates, such as a re-saved or resized picture or the frames of a burst.

They must stay on one side of the split, or the held-out scores would be too good. Images are
compared as small grey thumbnails. Each of several rounds sorts the thumbnails by a
locality-sensitive hash and compares only neighbours in that order, so the time is O(N log N).
"""

import functools
import math

import numpy as np

from revgen.data.prepared import CHUNK_ENTRIES, chunks
from revgen.values import Values

CELLS = 64
"""The most pixels in a thumbnail."""
LOOSE, NEAR, NEARER = 0.25, 0.12, 0.06
"""Thresholds on the RMS difference of two thumbnails, divided by their contrast.

Pairs below NEAR are linked, or only those below NEARER if NEAR would link most of the set. Pairs
below LOOSE are linked if they look like a burst.
"""
LONGEST_BURST = 12
"""Loose links that join more groups than this are ignored, as merely similar images."""
ROUNDS, BITS, NEIGHBOURS = 16, 32, 3
LARGE_SHARE = 1 / 20
CHUNK_ROWS = 4096


def group_keys(images: np.ndarray, digests: np.ndarray, files: np.ndarray) -> np.ndarray:
    """Return a uint64 key per image, shared with its near-duplicates and with its file's pages.

    An image that is alone in its group keeps its own digest. Large groups get keys in the upper
    half of the range, so the split, which holds out low keys, prefers small groups.

    Args:
        images: (N, C, H, W).
        digests: A hash of each image's content, (N,).
        files: The index of the file that each image came from, in rising order.
    """
    distinct, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    count = len(distinct)

    groups = functools.partial(_connected_components, count)
    pairs, ratios = _near_pairs(*_thumbnails(images, firsts))
    tight = groups(linked := pairs[:, ratios < NEAR])
    if 2 * np.bincount(tight).max() > count:  # Most images are linked, like a video's frames.
        tight = groups(linked := pairs[:, ratios < NEARER])
    loose = groups(pairs)
    joined = np.bincount(loose[np.unique(tight, return_index=True)[1]])
    is_burst = (joined <= LONGEST_BURST) & (2 * np.bincount(loose) <= count)
    linked = np.hstack([linked, pairs[:, is_burst[loose[pairs[0]]]]])
    if files[0] != files[-1]:  # Link each file's pages, unless the set is a single file.
        # A page that several files share, such as a blank one, must not join them all.
        file_counts = np.bincount(np.unique(files * count + inverse) % count)
        own, owners = (x[file_counts[inverse] == 1] for x in (inverse, files))
        linked = np.hstack([linked, np.stack([own[:-1], own[1:]])[:, owners[:-1] == owners[1:]]])
    group = groups(linked)
    # A group's key is the digest of a pseudo-random member. Taking the smallest digest would make
    # larger groups more likely to be held out.
    shuffled = np.argsort(distinct.byteswap())
    keys = distinct[shuffled[np.unique(group[shuffled], return_index=True)[1]]]
    keys[np.bincount(group) > max(1, LARGE_SHARE * count)] |= np.uint64(2**63)
    return keys[group[inverse]]


def _connected_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Label each node with its component, given edges (2, M). Importing SciPy would take longer."""
    roots = np.arange(count)
    while ((ends := roots[pairs])[0] != ends[1]).any():
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while (roots != (further := roots[roots])).any():
            roots = further
    return np.unique(roots, return_inverse=True)[1]


def _thumbnails(images: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the thumbnails of these rows minus the mean thumbnail, (N, cells), and their contrast.

    The contrast is capped by the distance from that mean. Otherwise a feature that all the images
    share, such as a coastline in maps, would make them all look like duplicates.
    """
    channels, height, width = images.shape[1:]
    down = min(height, max(1, round(math.sqrt(CELLS * height / width))), CELLS)
    vertical, horizontal = _averaging(height, down), _averaging(width, min(width, CELLS // down))
    step = max(1, CHUNK_ENTRIES // 4 // images[0].size)
    values = Values.of(images[np.sort(rows[: 8 * step])])
    weights = np.linspace(1, 0.4, channels) / channels  # Equal ones would erase one-hot masks.

    def thumbnails_of(some: np.ndarray) -> np.ndarray:
        narrow = images[some].reshape(-1, width) @ horizontal.T
        cells = vertical @ narrow.reshape(len(some), channels, height, -1)
        cells = values.rescaled(cells).clip(-100, 100)
        return np.tensordot(cells, weights, (1, 0)).reshape(len(some), -1)

    mean = np.vstack([thumbnails_of(part) for part in chunks(rows[:256], step)]).mean(0)
    thumbnails, contrast = np.empty((len(rows), len(mean)), np.float16), np.empty(len(rows))
    for part in chunks(np.argsort(rows), step):  # Read in the order of storage.
        own = thumbnails_of(rows[part])
        thumbnails[part] = own - mean
        contrast[part] = np.sqrt(np.minimum(own.var(1), np.square(own - mean).mean(1)))
    return thumbnails, contrast


def _averaging(length: int, cells: int) -> np.ndarray:
    """Return the matrix (cells, length) that averages a row of pixels into equal bins."""
    inside = np.arange(length) * cells // length == np.arange(cells)[:, None]
    return inside / inside.sum(1, keepdims=True)


def _near_pairs(thumbnails: np.ndarray, contrast: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs (2, M) that are closer than LOOSE, and their relative differences."""
    random, count = np.random.default_rng(0), len(thumbnails)
    found, ratios = np.empty(0, np.int64), np.empty(0, np.float32)
    for _ in range(ROUNDS):
        hyperplanes = random.standard_normal((thumbnails.shape[1], BITS), np.float32)
        sides = (x.astype(np.float32) @ hyperplanes > 0 for x in chunks(thumbnails, CHUNK_ROWS))
        order = np.argsort(np.vstack([np.packbits(part, 1) for part in sides]).view(">u4")[:, 0])
        new = [(found, ratios)]
        for start in range(0, count, CHUNK_ROWS):
            rows = order[start : start + CHUNK_ROWS + NEIGHBOURS]
            x = thumbnails[rows].astype(np.float32)
            for gap in range(1, NEIGHBOURS + 1):
                a, b, apart = rows[:-gap], rows[gap:], x[:-gap] - x[gap:]
                difference = np.sqrt(np.einsum("ij,ij->i", apart, apart) / x.shape[1])
                scale = np.minimum(contrast[a], contrast[b])
                is_near = difference < LOOSE * scale
                pair = np.minimum(a, b) * count + np.maximum(a, b)
                new.append((pair[is_near], difference[is_near] / scale[is_near]))
        found, ratios = map(np.concatenate, zip(*new, strict=True))
        found, firsts = np.unique(found, return_index=True)
        ratios = ratios[firsts]
    return np.stack(np.divmod(found, count)), ratios
