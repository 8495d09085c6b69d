"""Helpers for working batch by batch: counting the inputs, and checking and joining results."""

from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch import Tensor

from revgen.core.devices import host_memory
from revgen.errors import RevgenError


def check_finite(finite: Tensor) -> None:
    """Raise an error unless `finite`, the result of `x.isfinite().all()`, is true."""
    if not finite:
        raise RevgenError("The model gave values that are not finite. Train it again.")


def count_of(images: Any) -> int:
    """The number of images in a user's array, without loading them."""
    if isinstance(images, str) or not isinstance(images, Sized):
        raise RevgenError(
            f"Images must be an array (N, C, H, W), not a {type(images).__name__}. For files, use "
            "revgen.read_images."
        )
    return len(images)


def gather(n: int, batches: Iterable[Tensor]) -> Tensor:
    """Concatenate batches that have n rows in all into one tensor on the CPU.

    The result is allocated once. Keeping many small tensors between large ones fragments the heap.
    """
    rows, done = torch.empty(0), 0
    for batch in batches:
        if not done:
            if (size := int(n) * batch[0].nbytes) > host_memory():
                raise RevgenError(
                    f"The results for {n:,} images need {size / 1e9:,.1f} GB, which is more memory "
                    "than this machine has. Ask for fewer at a time. In Python, model.batches(n) "
                    "draws any number of images, a batch at a time."
                )
            rows = torch.empty(n, *batch.shape[1:], dtype=batch.dtype, device="cpu")
        rows[done : done + len(batch)] = batch
        done += len(batch)
    return rows
