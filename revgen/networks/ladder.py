"""The ladder: a U-Net on Haar coefficients, and the statistics of the data that it works in."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.diffusion import Schedule
from revgen.networks import blocks as network, haar

BAND_FLOOR = 0.01
"""The least spread of a band, about one 8-bit level, so that constant bands divide safely."""
PIXEL_FLOOR = 0.05
LOWEST_NOISE = (1 / 30, 1 / 5.5)
"""The range of the lowest noise level, as shares of the pixels' spread."""
HIGHEST_NOISE = 25
"""The highest noise level, in spreads of the widest band, so that the first state is Gaussian."""
LABEL_GAIN = 8
"""Classes start out as the null class, and would take long to grow apart at the common rate."""


class Ladder(nn.Module):
    """A U-Net whose decoder emits the law of one group of Haar coefficients after another.

    Attributes:
        centre: The data's mean in each channel, (C, 1, 1).
        spread: The data's standard deviation about that mean.
        temperature: A factor on the scales of the step down to the image, for each coefficient.
        labels: What each class adds to the encoder at each level.
        autoregressive: Whether a group's law depends on the values of earlier groups.
    """

    centre: Tensor
    spread: Tensor
    temperature: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        widths: Sequence[int],
        components: int,
        classes: int,
        autoregressive: bool,
    ) -> None:
        super().__init__()
        channels, constants = shape[0], haar.pyramid(torch.ones(1, *shape[1:]))
        each = [widths[min(i, len(widths) - 1)] for i in range(len(constants))]
        neighbours = zip([None, *each[:-1]], each, [*each[1:], None], strict=True)
        self.widths, self.components, self.autoregressive = each, components, autoregressive
        self.register_buffer("centre", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("temperature", torch.ones(*shape))
        self.embedding = network.Embedding(sum(each))
        self.levels = cast(
            list[network.Level],
            nn.ModuleList(
                network.Level(channels, constant[0].contiguous(), trio, components)
                for constant, trio in zip(constants, neighbours, strict=True)
            ),
        )
        self.labels = nn.Parameter(torch.zeros(classes, sum(each))) if classes else None
        self.saturation = nn.Linear(8 * channels, each[0], bias=False)
        self.tail = network.Block(each[0], self.levels[0].grid)
        self.tail_head = network.zero_linear(each[0], 4 * channels)

    def measure(self, x_0: Tensor) -> None:
        """Take the data's statistics from a sample."""
        self.centre.copy_(x_0.mean((0, 2, 3)).view(-1, 1, 1))
        x_0 = x_0 - self.centre
        self.spread.copy_(x_0.square().mean().sqrt().clamp(min=PIXEL_FLOOR))
        for level, coefficients in zip(self.levels, haar.pyramid(x_0), strict=True):
            for band in haar.bands(*level.size):
                power = coefficients[..., band[0], band[1]].square().mean((0, 2, 3))
                level.std[:, band[0], band[1]] = power.sqrt().clamp(min=BAND_FLOOR).view(-1, 1, 1)

    def schedule(self, lowest: float | None = None) -> Schedule:
        """Noise levels that suit the data's statistics, unless the lowest is given.

        The first step draws an image of about 8 by 8, and the last one leaves faint details.
        """
        spread = float(self.spread)
        widest = max(spread, *(float(level.std.max()) for level in self.levels))
        fine, coarse = (
            float(torch.stack([level.std[0, -1, 0], level.std[0, 0, -1]]).max())
            for level in (self.levels[0], self.levels[max(0, len(self.levels) - 3)])
        )
        least, most = (share * spread for share in LOWEST_NOISE)
        lowest = lowest or min(max(fine / 2, least), most)
        return Schedule(lowest, max(2 * coarse, spread), HIGHEST_NOISE * widest)

    def features(
        self, x: Tensor, t: Tensor, tau: Tensor, label: Tensor | int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The Haar levels of x = x_0 + t n, finest first, and the encoder's features at each."""
        pyramid, biases = haar.pyramid(x - self.centre), self.embedding(t, tau)
        if self.labels is not None:
            row = F.pad(self.labels, (0, 0, 0, 1))[label]  # The null class, -1, adds nothing.
            biases = biases + LABEL_GAIN * row.view(-1, 1, 1, row.shape[-1])
        skips: list[Tensor] = []
        finest, *coarser = biases.split(self.widths, -1)
        finest = finest + self.saturation(network.saturation(x, t))
        for level, noisy, bias in zip(self.levels, pyramid, [finest, *coarser], strict=True):
            skips.append(level.features(noisy, t, bias, skips[-1] if skips else None))
        return pyramid, skips

    def finish(self, h: Tensor, estimate: Tensor, t: Tensor) -> Tensor:
        """The mean of the image at the noise level t, from the decoder's top."""
        finest = self.levels[0]
        out = network.unstack_bands(network.planes(self.tail_head, self.tail(h)), finest.size)
        level = estimate + wiener_error(finest.std, t) * out
        return haar.from_luma_chroma(haar.merge(level)) + self.centre


def wiener_error(std: Tensor, t: Tensor) -> Tensor:
    """The error of the best linear estimate of a signal of spread `std` in noise of level t."""
    return std * t * (std**2 + t**2).rsqrt()
