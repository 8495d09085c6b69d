"""Whether v is uniform on images that the model has not seen, counted a batch at a time."""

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
        counts: (blocks, scales, BINS), on the CPU. The blocks are those of the traces, and the
            scales are the levels of the Haar transform, finest first.
    """

    def __init__(self) -> None:
        self.counts = torch.zeros((), dtype=torch.int64, device="cpu")

    def add(self, trace: "Trace") -> None:
        """Count the v of one batch."""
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
        """The distance of v from uniform, pooled within each block: (blocks,)."""
        return kolmogorov(self.counts.sum(1))

    def kolmogorov_by_scale(self) -> Tensor:
        """The same for each scale on its own: (blocks, scales)."""
        return kolmogorov(self.counts)


def kolmogorov(counts: Tensor) -> Tensor:
    """max |F(v) - v| over the edges of equal bins (..., bins). The supremum is within one bin."""
    cdf = counts.cumsum(-1).double()
    edges = torch.arange(1, cdf.shape[-1] + 1).to(cdf) / cdf.shape[-1]
    return (cdf / cdf[..., -1:] - edges).abs().amax(-1)


def block_names(blocks: int) -> list[str]:
    """What each block of a trace makes, in the order of use. Step 1 is the noisiest."""
    return ["first state", *(f"step {k}" for k in range(1, blocks - 1)), "to the image"]
