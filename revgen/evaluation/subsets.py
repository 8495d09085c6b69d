"""Random subsets of images, read a batch at a time, and a progress bar for them."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from revgen.data.image_set import Rows

Images = Rows | np.ndarray
"""Images (N, C, H, W). They may be memory-mapped, so only those that are indexed are read."""


def chosen(images: Images, n: int, batch_size: int, seed: int = 0) -> Iterator[Tensor]:
    """Yield batches of n random images. They keep their order, so a batch may be of one class."""
    return (torch.tensor(images[rows]) for rows in _indices(len(images), n, batch_size, seed))


def chosen_rows(images: Rows, n: int, batch_size: int, seed: int = 0) -> Iterator[Rows]:
    """Yield the batches of `chosen` as `Rows`, which keep their labels and paired inputs."""
    return map(images.where, _indices(len(images), n, batch_size, seed))


def _indices(count: int, n: int, batch_size: int, seed: int) -> Iterator[np.ndarray]:
    rows = np.sort(np.random.default_rng(seed).choice(count, n, replace=False))
    return (rows[i : i + batch_size] for i in range(0, n, batch_size))


def progress[Batch: (Tensor, Rows)](
    batches: Iterable[Batch], total: int, title: str
) -> Iterator[Batch]:
    """Pass the batches on. If they take more than a second, a progress bar counts their images."""
    with tqdm(desc=title, total=total, unit="image", delay=1, mininterval=1) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))
