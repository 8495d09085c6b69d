"""The Haar basis for one shape of image, with the statistics of the data in it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from revgen.core.diffusion import Schedule
from revgen.core.walk import Index
from revgen.networks import haar

BAND_FLOOR = 0.01
"""The least spread of a band, about one 8-bit level, so that constant bands divide safely."""
PIXEL_FLOOR = 0.05
LOWEST_NOISE = (1 / 30, 1 / 5.5)
"""The range of the lowest noise level, as shares of the pixels' spread."""
HIGHEST_NOISE = 25
"""The highest noise level, in spreads of the widest band, so that the first state is Gaussian."""


class Basis(nn.Module):
    """Takes images to centred Haar coefficients and back.

    Attributes:
        centre: The data's mean in each channel, (C, 1, 1).
        spread: The data's standard deviation about that mean.
        std: That of each level, band and channel, shaped to broadcast against a level:
            (levels, 4, 1, C, 1, 1).
        turn: The principal axes of the channels, as rows, which take the place of luma and chroma
            unless there are one or three channels.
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

    def turned(self, x: Tensor, back: bool = False) -> Tensor:
        """Images (..., C, H, W) along the principal axes, or from them back to their channels."""
        if self.turn is None:
            return x
        turn = self.turn.double()  # Neither autocast nor TF32 lowers the precision of float64.
        turn = 1.5 * turn - 0.5 * turn @ turn.T @ turn  # Codes need it orthogonal in all digits.
        return ((turn.T if back else turn) @ x.double().flatten(-2)).to(x).view(x.shape)

    def pyramid(self, x: Tensor) -> list[Tensor]:
        """The levels (4, N, C, rows, columns) of images less the centre, finest first."""
        return haar.pyramid(self.turned(x - self.centre))

    def image(self, finest: Tensor) -> Tensor:
        """The images (N, C, H, W) that have this finest level."""
        merged = haar.from_luma_chroma(haar.merge(finest, self.sizes[0]))
        return self.turned(merged, back=True) + self.centre

    def transform(self, x: Tensor) -> Tensor:
        """The coefficients of images less the centre, in the images' own shape."""
        return haar.transform(self.turned(x - self.centre))

    def inverse(self, coefficients: Tensor) -> Tensor:
        """The inverse of `transform`."""
        return self.turned(haar.inverse(coefficients), back=True) + self.centre

    def groups(self) -> list[Index]:
        """The index of each group in `transform`'s layout, in the order of drawing."""
        return [(..., channels, *place) for *_, channels, place in haar.groups(self.shape)]

    def coefficient_std(self) -> Tensor:
        """`std` for each coefficient, in `transform`'s layout: (1, C, H, W)."""
        grids = map(haar.grid_of, self.sizes)
        levels = [std.expand(-1, -1, -1, *grid) for std, grid in zip(self.std, grids, strict=True)]
        return haar.lay_out(levels, self.sizes[0])

    def fit(self, x_0: Tensor) -> None:
        """Take the statistics from a sample of the data."""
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
        """Noise levels that suit the data's statistics, unless the lowest is given.

        The first step draws an image of about 8 by 8, and the last one leaves faint details.
        """
        spread = float(self.spread)
        edges = self.std[:, 1:3, 0, 0].flatten(1).amax(1).tolist()  # of luma, on each level
        fine, coarse = edges[0], edges[max(0, len(edges) - 3)]
        least, most = (share * spread for share in LOWEST_NOISE)
        lowest = lowest or min(max(fine / 2, least), most)
        widest = max(spread, float(self.std.max()))
        return Schedule(lowest, max(2 * coarse, spread), HIGHEST_NOISE * widest)


def _principal_axes(x: Tensor) -> Tensor:
    """Those of the channels' details, in which each level counts alike. The widest comes first."""
    covariance = torch.zeros(x.shape[1], x.shape[1], dtype=torch.float64, device=x.device)
    for level in haar.pyramid(x):
        details = level[1:].movedim(2, 0).flatten(1).double()
        covariance += details @ details.T / details.square().sum().clamp(min=1e-30)
    axes = torch.linalg.eigh(covariance).eigenvectors.T.flip(0)
    return axes * torch.where(axes.sum(1, keepdim=True) < 0, -1, 1)  # signed as luma is
