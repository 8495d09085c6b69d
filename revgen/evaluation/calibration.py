"""Calibration: whether v, the model's cdf at the true noise, is uniform on held-out images."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from revgen.networks import haar

if TYPE_CHECKING:
    from revgen.images.codes import Trace

BINS, SHOWN_BINS = 1000, 20


class Calibration:
    """Histograms of v, in memory that does not grow with the number of images.

        calibration = Calibration()
        for first in range(0, len(images), 100):
            calibration.add(model.trace(images[first : first + 100], first=first))
        worst = calibration.kolmogorov().max()

    Attributes:
        counts: (blocks, scales, BINS), on the CPU. A block is the first state or one reverse step,
            as in `Trace`. The scales are those of the Haar transform, finest first.
    """

    def __init__(self) -> None:
        self.counts = torch.zeros((), dtype=torch.int64, device="cpu")

    def add(self, trace: "Trace") -> None:
        """Add the v of one batch to the histograms."""
        z = trace.z  # (N, blocks, C, H, W)
        blocks, sizes = z.shape[1], haar.sizes(*z.shape[-2:])
        row = torch.arange(blocks, device=z.device).view(-1, 1, 1, 1) * len(sizes)
        row = row.repeat(1, 1, *z.shape[-2:])
        for height, width in sizes[1:]:
            row[..., :height, :width] += 1
        bins = (torch.special.ndtr(z) * BINS).long().clamp(0, BINS - 1)
        counts = (row * BINS + bins).flatten().bincount(minlength=blocks * len(sizes) * BINS)
        self.counts = self.counts + counts.view(blocks, len(sizes), BINS).cpu()

    def histogram(self) -> Tensor:
        """The density of v in each block, (blocks, SHOWN_BINS)."""
        counts = self.counts.sum(1).unflatten(1, (SHOWN_BINS, -1)).sum(2).double()
        return counts / counts.mean(1, keepdim=True)

    def kolmogorov(self) -> Tensor:
        """The Kolmogorov distance of v from uniform, pooled within each block: (blocks,)."""
        return _distance_from_uniform(self.counts.sum(1))

    def kolmogorov_by_scale(self) -> Tensor:
        """The Kolmogorov distance for each block and each scale: (blocks, scales)."""
        return _distance_from_uniform(self.counts)


def _distance_from_uniform(counts: Tensor) -> Tensor:
    """max |F(v) - v| from histograms (..., bins) of v. It is exact to within one bin's width."""
    cdf = counts.cumsum(-1).double()
    edges = torch.arange(1, cdf.shape[-1] + 1).to(cdf) / cdf.shape[-1]
    return (cdf / cdf[..., -1:] - edges).abs().amax(-1)


def block_names(blocks: int) -> list[str]:
    """A name for each block of a trace, in the order of sampling. Step 1 is the noisiest."""
    return ["first state", *(f"step {k}" for k in range(1, blocks - 1)), "to the image"]
