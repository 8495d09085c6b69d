"""Conditions that are images, as a `Hint` for each Haar level: the one way that networks get them.

Known pixels, a small image and a paired image all explain a part of each coefficient of x_0, and
leave a share of its spread. A coefficient that covers only known pixels is known exactly, and so
is every coefficient that is coarser than a small image's pixels.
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
    filled = _filled(condition.known - basis.centre, 1 - lack[:, -1:]) + basis.centre
    hints = []
    for k, (level, std) in enumerate(zip(basis.pyramid(filled), basis.std, strict=True)):
        own, above = (min(i, NOTHING_KNOWN - 1) for i in (k, k + 1))
        corners = blocks.fold(1 - lack[:, own, :, :, None])
        lack = _halved(lack)
        share = torch.stack([lack[:, above], *3 * [lack[:, own]]])[:, :, None]
        masks = corners, 1 - lack[:, above, :, :, None], 1 - lack[:, -1, :, :, None]
        features = torch.cat([_features(level / std), *masks], -1)
        hints.append(Hint(level * (1 - share), share.maximum(LEAST_SPREAD / std), features))
    return hints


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
            hints.append(Hint(guess, share, _features(level / std)))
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
        Hint(a.base + a.share * b.base, a.share * b.share, torch.cat([a.features, b.features], -1))
        for a, b in zip(known, paired, strict=True)
    ]


def imposing(hints: list[Hint], inputs: Inputs) -> Callable[[Index, Prediction], Prediction]:
    """What holds the predictions of a network to a known part that it cannot read.

    Each mixture moves to the Wiener estimate around the hint as far as its coefficient is known,
    and narrows as far, so it stays a monotone cdf.
    """
    size, std = inputs.x.shape[-2:], inputs.basis.coefficient_std()
    base, noisy = haar.lay_out([h.base for h in hints], size), haar.lay_out(inputs.pyramid, size)
    share = haar.lay_out([h.share.expand_as(h.base) for h in hints], size)
    gain = (share * std) ** 2 / ((share * std) ** 2 + inputs.t**2)
    target = base.lerp((1 - share) * noisy, gain)

    def impose(index: Index, p: Prediction) -> Prediction:
        left = share[index]
        mean, least = target[index].addcmul(left, p.mean), (1 - left) * LEAST_SPREAD**2
        return p._replace(mean=mean, offset=left * p.offset, variance=left**2 * p.variance + least)

    return impose


def _features(level: Tensor) -> Tensor:
    return heads.bounded(level).permute(1, 3, 4, 0, 2).flatten(3)


def _halved(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2, ceil_mode=True)


def _filled(x: Tensor, weight: Tensor) -> Tensor:
    """x where the weight is 1, and elsewhere a smooth blend of the nearest such pixels, or 0."""
    sums = [torch.cat([x.masked_fill(weight == 0, 0), weight], 1)]
    while max(sums[-1].shape[2:]) > 1:
        sums.append(_halved(sums[-1]))
    filled = torch.zeros_like(sums[-1][:, :-1])
    for level in reversed(sums):
        total, count = level[:, :-1], level[:, -1:]
        coarse = F.interpolate(filled, level.shape[2:], mode="bilinear").to(total)
        filled = coarse.lerp(total / count.clamp(min=1e-6), (4 * count).clamp(max=1))
    return filled
