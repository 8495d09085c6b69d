"""Images a batch at a time, with a progress bar."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from revgen.data.images import Rows

Images = Rows | np.ndarray
"""uint8 (N, C, H, W). Only what is indexed is read."""


def chosen(images: Images, n: int, batch_size: int, seed: int = 0) -> Iterator[Tensor]:
    """A random choice of n of the images, in their own order, which is often by class."""
    rows = np.sort(np.random.default_rng(seed).choice(len(images), n, replace=False))
    return (torch.tensor(images[rows[i : i + batch_size]]) for i in range(0, n, batch_size))


def progress(batches: Iterable[Tensor], total: int, title: str) -> Iterator[Tensor]:
    """The same batches. If they take over a second, a bar counts their images."""
    with tqdm(desc=title, total=total, unit="image", delay=1, mininterval=1) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))
