"""8-bit pixels as states, and the checking and gathering of results."""

from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch import Tensor

from revgen.core.devices import host_memory
from revgen.errors import RevgenError


def as_states(pixels: Tensor) -> Tensor:
    """Pixels from 0 to 255 as floats from -1 to 1."""
    return pixels / 127.5 - 1


def as_bytes(x: Tensor) -> Tensor:
    """The inverse of `as_states`, as uint8 on the CPU."""
    check_finite(x.isfinite().all())
    return ((x + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).cpu()


def check_finite(finite: Tensor) -> None:
    """Refuse images of which `finite` says that they are not."""
    if not finite:
        raise RevgenError("The model gave values that are not finite. Train it again.")


def count_of(images: Any) -> int:
    """How many images a user gave, without reading them."""
    if isinstance(images, str) or not isinstance(images, Sized):
        raise RevgenError(
            f"Images must be an array (N, C, H, W), not a {type(images).__name__}. For files, use "
            "revgen.read_images."
        )
    return len(images)


def gather(n: int, batches: Iterable[Tensor]) -> Tensor:
    """Batches of n rows in all, as one tensor on the CPU.

    It is one allocation: many small ones, kept between large ones, fragment the heap.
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
