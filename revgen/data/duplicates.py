"""Groups of near-duplicates: a picture saved again or resized, or the frames of a burst.

Images are compared as grey thumbnails. Each of several rounds sorts these by a locality-sensitive
hash and compares only neighbours in that order, so the time grows as N log N.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from revgen.data.prepared import PIECE_ENTRIES
from revgen.values import Values

CELLS = 64
LOOSE, NEAR, NEARER = 0.25, 0.12, 0.06
"""Differences between thumbnails, over their contrast, below which they may be linked."""
LONGEST_BURST = 12
"""Loose links count only where they join at most so many groups. More is a kind of image."""
ROUNDS, BITS, NEIGHBOURS = 16, 32, 3
LARGE_SHARE = 1 / 20
ROWS = 4096


def group_keys(images: np.ndarray, digests: np.ndarray, files: np.ndarray) -> np.ndarray:
    """A hash for each image (N, C, H, W), which its near-duplicates and its file's pages share.

    An image that has none keeps its own digest. The hash of a large group is in the upper half of
    the range, so that the split takes small groups first.

    Args:
        digests: A hash of each image's content.
        files: The number of the file that each image is from.
    """
    distinct, firsts, places = np.unique(digests, return_index=True, return_inverse=True)
    count = len(distinct)

    groups = functools.partial(_components, count)
    pairs, ratios = _near_pairs(*_thumbnails(images, firsts))
    tight = groups(linked := pairs[:, ratios < NEAR])
    if 2 * np.bincount(tight).max() > count:  # Most of the set is one chain, as in a film.
        tight = groups(linked := pairs[:, ratios < NEARER])
    loose = groups(pairs)
    joined = np.bincount(loose[np.unique(tight, return_index=True)[1]])
    is_burst = (joined <= LONGEST_BURST) & (2 * np.bincount(loose) <= count)
    linked = np.hstack([linked, pairs[:, is_burst[loose[pairs[0]]]]])
    if files[0] != files[-1]:  # The pages of a set's only file must be split.
        # A page that several files share, such as a blank one, must not join them all.
        homes = np.bincount(np.unique(files * count + places) % count)
        own, owners = (x[homes[places] == 1] for x in (places, files))
        linked = np.hstack([linked, np.stack([own[:-1], own[1:]])[:, owners[:-1] == owners[1:]]])
    group = groups(linked)
    # The least digest would make a group's chance of being held out grow with its size.
    by_chance = np.argsort(distinct.byteswap())
    keys = distinct[by_chance[np.unique(group[by_chance], return_index=True)[1]]]
    keys[np.bincount(group) > max(1, LARGE_SHARE * count)] |= np.uint64(2**63)
    return keys[group[places]]


def _components(count: int, pairs: np.ndarray) -> np.ndarray:
    """The number of each node's connected component. Importing SciPy's would take longer."""
    roots = np.arange(count)
    while ((ends := roots[pairs])[0] != ends[1]).any():
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while (roots != (further := roots[roots])).any():
            roots = further
    return np.unique(roots, return_inverse=True)[1]


def _thumbnails(images: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These rows' thumbnails less the set's mean one, (N, cells), and each one's contrast.

    The contrast is no more than the distance from that mean, since what all images share, such as
    a coastline, makes no two of them duplicates.
    """
    channels, height, width = images.shape[1:]
    down = min(height, max(1, round(math.sqrt(CELLS * height / width))), CELLS)
    vertical, horizontal = _averaging(height, down), _averaging(width, min(width, CELLS // down))
    step = max(1, PIECE_ENTRIES // 4 // images[0].size)
    values = Values.of(images[np.sort(rows[: 8 * step])])
    weights = np.linspace(1, 0.4, channels) / channels  # Unequal, so that one-hot masks show.

    def small(some: np.ndarray) -> np.ndarray:
        cells = values.rescaled(
            vertical
            @ (images[some].reshape(-1, width) @ horizontal.T).reshape(
                len(some), channels, height, -1
            )
        ).clip(-100, 100)
        return np.tensordot(cells, weights, (1, 0)).reshape(len(some), -1)

    mean = np.vstack([small(part) for part in _parts(rows[:256], step)]).mean(0)
    thumbnails, contrast = np.empty((len(rows), len(mean)), np.float16), np.empty(len(rows))
    for part in _parts(np.argsort(rows), step):  # in the order of the disk
        own = small(rows[part])
        thumbnails[part] = own - mean
        contrast[part] = np.sqrt(np.minimum(own.var(1), np.square(own - mean).mean(1)))
    return thumbnails, contrast


def _averaging(length: int, cells: int) -> np.ndarray:
    """The matrix (cells, length) that averages a row of pixels over equal stretches."""
    inside = np.arange(length) * cells // length == np.arange(cells)[:, None]
    return inside / inside.sum(1, keepdims=True)


def _near_pairs(thumbnails: np.ndarray, contrast: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs (2, M) of near thumbnails, and their difference over their contrast."""
    random, count = np.random.default_rng(0), len(thumbnails)
    found, ratios = np.empty(0, np.int64), np.empty(0, np.float32)
    for _ in range(ROUNDS):
        planes = random.standard_normal((thumbnails.shape[1], BITS), np.float32)
        sides = (part.astype(np.float32) @ planes > 0 for part in _parts(thumbnails, ROWS))
        order = np.argsort(np.vstack([np.packbits(part, 1) for part in sides]).view(">u4")[:, 0])
        new = [(found, ratios)]
        for start in range(0, count, ROWS):
            rows = order[start : start + ROWS + NEIGHBOURS]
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


def _parts(x: np.ndarray, step: int) -> Iterator[np.ndarray]:
    return (x[start : start + step] for start in range(0, len(x), step))
