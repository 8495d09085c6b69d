"""`Basis`: the Haar transform for one shape of image, with the data's statistics in each band."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from revgen.core.diffusion import Schedule
from revgen.core.walk import Index
from revgen.networks import haar

BAND_FLOOR = 0.01
"""The least standard deviation of a band, about one 8-bit value, which avoids dividing by zero."""
PIXEL_FLOOR = 0.05
"""The least standard deviation of the pixels."""
LOWEST_NOISE = (1 / 30, 1 / 5.5)
"""The range of the lowest noise level, as fractions of the pixels' standard deviation."""
HIGHEST_NOISE = 25
"""The highest noise level over the largest band's std. Sampling can then start from a Gaussian."""


class Basis(nn.Module):
    """Converts images to centred Haar coefficients and back.

    Attributes:
        centre: The data's mean in each channel, (C, 1, 1).
        spread: The standard deviation of the pixels about that mean, a scalar.
        std: The root mean square of the coefficients in each level, band and channel, with the
            shape (levels, 4, 1, C, 1, 1), so that `std[i]` broadcasts against level i.
        turn: The rotation to the principal axes of the channels, (C, C). It replaces luma and
            chroma, and is None for images of one or three channels.
    """

    centre: Tensor
    spread: Tensor
    std: Tensor
    turn: Tensor | None

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.sizes = tuple(shape), haar.sizes(*shape[1:])
        self.register_buffer("centre", torch.zeros(shape[0], 1, 1))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("std", torch.ones(len(self.sizes), 4, 1, shape[0], 1, 1))
        self.register_buffer("turn", None if shape[0] in (1, 3) else torch.eye(shape[0]))

    def rotated(self, x: Tensor, back: bool = False) -> Tensor:
        """Rotate the channels of images (..., C, H, W) to their principal axes, or `back`."""
        if self.turn is None:
            return x
        turn = self.turn.double()  # Neither autocast nor TF32 lowers the precision of float64.
        # One Newton-Schulz step makes it orthogonal beyond float32's precision, as codes need.
        turn = 1.5 * turn - 0.5 * turn @ turn.T @ turn
        return ((turn.T if back else turn) @ x.double().flatten(-2)).to(x).view(x.shape)

    def pyramid(self, x: Tensor) -> list[Tensor]:
        """The Haar levels of the centred images, finest first, each (4, N, C, rows, columns)."""
        return haar.pyramid(self.rotated(x - self.centre))

    def image(self, finest: Tensor) -> Tensor:
        """Rebuild images (N, C, H, W) from the four bands of their finest level."""
        merged = haar.from_luma_chroma(haar.merge(finest, self.sizes[0]))
        return self.rotated(merged, back=True) + self.centre

    def transform(self, x: Tensor) -> Tensor:
        """Centre images and return their Haar coefficients, laid out in the images' shape."""
        return haar.transform(self.rotated(x - self.centre))

    def inverse(self, coefficients: Tensor) -> Tensor:
        """Invert `transform`."""
        return self.rotated(haar.inverse(coefficients), back=True) + self.centre

    def groups(self) -> list[Index]:
        """The index of each group of coefficients in `transform`'s layout, in sampling order."""
        return [(..., channels, *place) for *_, channels, place in haar.groups(self.shape)]

    def coefficient_std(self) -> Tensor:
        """Expand `std` to every coefficient, in `transform`'s layout: (1, C, H, W)."""
        grids = map(haar.grid_of, self.sizes)
        levels = [std.expand(-1, -1, -1, *grid) for std, grid in zip(self.std, grids, strict=True)]
        return haar.lay_out(levels, self.sizes[0])

    def fit(self, x_0: Tensor) -> None:
        """Estimate the statistics from a sample of the data, (N, C, H, W)."""
        self.centre.copy_(x_0.mean((0, 2, 3)).view(-1, 1, 1))
        self.spread.copy_((x_0 - self.centre).square().mean().sqrt().clamp(min=PIXEL_FLOOR))
        if self.turn is not None:
            self.turn.copy_(_principal_axes(x_0 - self.centre))
        self.std.fill_(BAND_FLOOR)
        for std, level, size in zip(self.std, self.pyramid(x_0), self.sizes, strict=True):
            for band, place in ({0: None} | haar.bands(*size)).items():
                values = level[band] if place is None else haar.crop(level[band], place)
                std[band] = values.square().mean((0, 2, 3), True).sqrt().clamp(min=BAND_FLOOR)

    def schedule(self, lowest: float | None = None) -> Schedule:
        """Infer a noise schedule from the data's statistics. `lowest` overrides its lowest noise.

        The first reverse step then decides the image at about 8 by 8 pixels, and the last one
        leaves only faint details to the final mean.
        """
        spread = float(self.spread)
        edges = self.std[:, 1:3, 0, 0].flatten(1).amax(1).tolist()  # of luma, on each level
        fine, coarse = edges[0], edges[max(0, len(edges) - 3)]
        least, most = (share * spread for share in LOWEST_NOISE)
        lowest = lowest or min(max(fine / 2, least), most)
        widest = max(spread, float(self.std.max()))
        return Schedule(lowest, max(2 * coarse, spread), HIGHEST_NOISE * widest)


def _principal_axes(x: Tensor) -> Tensor:
    """The principal axes of the channels as rows, by falling variance of the Haar details.

    The covariance of each level is normalised first, so that all levels count equally.
    """
    covariance = torch.zeros(x.shape[1], x.shape[1], dtype=torch.float64, device=x.device)
    for level in haar.pyramid(x):
        details = level[1:].movedim(2, 0).flatten(1).double()
        covariance += details @ details.T / details.square().sum().clamp(min=1e-30)
    axes = torch.linalg.eigh(covariance).eigenvectors.T.flip(0)
    # Choose the signs so that, as with luma, a brighter pixel has a larger value.
    return axes * torch.where(axes.sum(1, keepdim=True) < 0, -1, 1)
