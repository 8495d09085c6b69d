"""Images a batch at a time, with a progress bar."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from revgen.data.image_set import Rows

Batch = TypeVar("Batch", Tensor, Rows)
Images = Rows | np.ndarray
"""(N, C, H, W). Only what is indexed is read."""


def chosen(images: Images, n: int, batch_size: int, seed: int = 0) -> Iterator[Tensor]:
    """A random choice of n of the images, in their own order, which is often by class."""
    return (torch.tensor(images[rows]) for rows in _places(len(images), n, batch_size, seed))


def chosen_rows(images: Rows, n: int, batch_size: int, seed: int = 0) -> Iterator[Rows]:
    """The same choice, unread, and with its labels and inputs."""
    return map(images.where, _places(len(images), n, batch_size, seed))


def _places(count: int, n: int, batch_size: int, seed: int) -> Iterator[np.ndarray]:
    rows = np.sort(np.random.default_rng(seed).choice(count, n, replace=False))
    return (rows[i : i + batch_size] for i in range(0, n, batch_size))


def progress(batches: Iterable[Batch], total: int, title: str) -> Iterator[Batch]:
    """The same batches. If they take over a second, a bar counts their images."""
    with tqdm(desc=title, total=total, unit="image", delay=1, mininterval=1) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))
