"""Converts between 8-bit pixels and the range -1 to 1, for the rival generators."""

import torch
from torch import Tensor

from revgen.images.batches import check_finite


def as_states(pixels: Tensor) -> Tensor:
    """Rescale pixels from the range 0 to 255 to floats from -1 to 1."""
    return pixels / 127.5 - 1


def as_bytes(x: Tensor) -> Tensor:
    """Invert `as_states`, and return uint8 on the CPU."""
    check_finite(x.isfinite().all())
    return ((x + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).cpu()
