"""Conditions that are images, as a `Hint` for each Haar level: the one way that networks get them.

Known pixels, a small image and a paired image all give a guess of each coefficient of x_0, and
leave it a share of its spread. A coefficient that covers only known pixels is known exactly, and
so is every coefficient that is coarser than a small image's pixels.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revgen.core.walk import Index
from revgen.networks import blocks, haar, heads
from revgen.networks.basis import Basis
from revgen.networks.interface import (
    NOTHING_KNOWN,
    Condition,
    Hint,
    Inputs,
    NetworkSpec,
    Prediction,
)
from revgen.networks.smoothing import halved, interpolated

LEAST_SPREAD = 0.002
"""What is left of a known coefficient's spread. It is that of a pixel within its 8-bit bin."""
MASK_FEATURES = 6


def width(spec: NetworkSpec) -> int:
    """How many features each position of a hint has."""
    return spec.reads_known * (4 * spec.shape[0] + MASK_FEATURES) + 4 * spec.given


def of_known(basis: Basis, condition: Condition) -> list[Hint] | None:
    """The hints of the condition's known part, if it has one."""
    if condition.known is None or condition.missing is None:
        return None
    levels = torch.arange(NOTHING_KNOWN, device=condition.missing.device).view(-1, 1, 1)
    # Channel k is the share of each cell's pixels that lack level k. The last is for all above.
    lack = (condition.missing > levels).to(condition.known)
    filled = interpolated(condition.known - basis.centre, condition.missing < NOTHING_KNOWN)
    ones, hints = haar.pyramid(torch.ones_like(lack[:1, :1])), []
    pyramid = basis.pyramid(filled + basis.centre)
    for k, (level, std) in enumerate(zip(pyramid, basis.std, strict=True)):
        own, above = (min(i, NOTHING_KNOWN - 1) for i in (k, k + 1))
        finer, lack = lack[:, own, None], halved(lack)
        low, holes = lack[:, above, None], lack[:, -1:]
        masks = blocks.fold(1 - finer.movedim(1, -1)), 1 - torch.cat([low, holes], 1).movedim(1, -1)
        features = torch.cat([_features(level / std), *masks], -1)
        # The blocks of a small image have no details of their own, so they get a plane's.
        planes = torch.stack(heads.smooth_bands(level[0], ones[k][0]))
        share, spill = _unknown_part(finer)
        share = torch.cat([low[None], share]).maximum(LEAST_SPREAD / std)
        hints.append(Hint(level + planes * (lack[:, own, None] - holes), share, spill, features))
    return hints


def _unknown_part(lack: Tensor) -> tuple[Tensor, Tensor]:
    """The `share` of the three bands of details, and the `spill`, of cells that lack so much.

    They are those of independent errors whose spreads are the cells' unknown shares.
    """
    even = F.pad(lack, (0, lack.shape[3] % 2, 0, lack.shape[2] % 2), "replicate")
    variance, covariances = (haar.split(even.square()) / 2).split([1, 3])
    spill = covariances / variance.clamp(min=1e-6)
    return variance.sqrt() * _left_by(spill), spill


def _left_by(spill: Tensor) -> Tensor:
    """The share of a detail's spread that is left once its low band is known. Some always is."""
    return (1 - 0.95 * spill.square()).sqrt()


class Pairing(nn.Module):
    """The best linear guess of each band of x_0 from the same band of the paired image.

    Attributes:
        basis: That of the paired images.
        weights: For each level and band, (levels, 4, channels of x_0, channels of the pair).
        share: The spread of the guess's error, as a share of the band's.
    """

    weights: Tensor
    share: Tensor

    def __init__(self, shape: Sequence[int], given: int) -> None:
        super().__init__()
        self.basis = Basis((given, *shape[1:]))
        levels = len(self.basis.sizes)
        self.register_buffer("weights", torch.zeros(levels, 4, shape[0], given))
        self.register_buffer("share", torch.ones(levels, 4, 1, shape[0], 1, 1))

    def forward(self, given: Tensor) -> list[Hint]:
        parts = zip(
            self.basis.pyramid(given), self.basis.std, self.weights, self.share, strict=True
        )
        hints = []
        for level, std, weights, share in parts:
            guess = weights[:, None].double() @ level.double().flatten(-2)  # as in `Basis.turned`
            guess = guess.to(level).unflatten(-1, level.shape[-2:])
            share = share.expand(-1, len(given), -1, -1, -1)
            hints.append(
                Hint(guess, share, torch.zeros_like(share[1:, :, :1]), _features(level / std))
            )
        return hints

    def fit(self, basis: Basis, x_0: Tensor, given: Tensor) -> None:
        """Take the statistics from a sample of pairs. `basis` has been fitted to x_0."""
        self.basis.fit(given)
        pairs = zip(self.basis.pyramid(given), basis.pyramid(x_0), strict=True)
        for k, both in enumerate(pairs):
            a, b = (level.movedim(2, -1).flatten(1, 3).double() for level in both)  # (4, rows, C)
            ridge = torch.diag_embed(self.basis.std[k].flatten(1).double().square())
            weights = torch.linalg.solve(a.mT @ a + a.shape[2] * ridge, a.mT @ b)
            error = (b - a @ weights).square().sum(1) / max(1, a.shape[1] - a.shape[2])
            error = error.sqrt().clamp(min=LEAST_SPREAD).view_as(basis.std[k])
            self.weights[k], self.share[k] = weights.mT, (error / basis.std[k]).clamp(max=1)


def joined(known: list[Hint], paired: list[Hint]) -> list[Hint]:
    """The hints of both conditions. The paired image explains what the known part leaves."""
    return [
        Hint(
            a.base.lerp(b.base, a.share),
            a.share * b.share,
            a.spill,
            torch.cat([a.features, b.features], -1),
        )
        for a, b in zip(known, paired, strict=True)
    ]


def imposing(hints: list[Hint], inputs: Inputs) -> Callable[[Index, Prediction], Prediction]:
    """What holds the predictions of a network to a known part that it cannot read.

    Each mixture moves to the Wiener estimate around the hint as far as its coefficient is known,
    and narrows as far, so it stays a monotone cdf.
    """
    size, std = inputs.x.shape[-2:], inputs.basis.coefficient_std()
    base, noisy = haar.lay_out([h.base for h in hints], size), haar.lay_out(inputs.pyramid, size)
    # Such a network does not pass a low band's error on, so the details keep their whole spread.
    shares = (torch.cat([h.share[:1], h.share[1:] / _left_by(h.spill)]) for h in hints)
    share = haar.lay_out([x.expand_as(h.base) for x, h in zip(shares, hints, strict=True)], size)
    gain = (share * std) ** 2 / ((share * std) ** 2 + inputs.t**2)
    target, error = (1 - share) * base.lerp(noisy, gain), (1 - share) ** 2 * gain * inputs.t**2

    def impose(index: Index, p: Prediction) -> Prediction:
        left = share[index]
        mean, variance = (
            target[index].addcmul(left, p.mean),
            error[index].addcmul(left**2, p.variance),
        )
        return p._replace(mean=mean, offset=left * p.offset, variance=variance)

    return impose


def _features(level: Tensor) -> Tensor:
    return heads.bounded(level).permute(1, 3, 4, 0, 2).flatten(3)
