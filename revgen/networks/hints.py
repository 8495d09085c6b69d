"""Converts conditions that are images into a `Hint` for each Haar level, which networks read.

Known pixels, a small image and a paired image each give an estimate of every coefficient of x_0,
and an uncertainty for it. A coefficient that covers only known pixels is known exactly, and so is
every coefficient that is coarser than a small image's pixels.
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
"""The uncertainty left in a known coefficient: about that of a pixel within its 8-bit bin."""
MASK_FEATURES = 6
"""The features that say what is known: four for the finer cells, and two for the low band."""


def width(spec: NetworkSpec) -> int:
    """The number of channels in `Hint.features`."""
    return spec.reads_known * (4 * spec.shape[0] + MASK_FEATURES) + 4 * spec.given


def of_known(basis: Basis, condition: Condition) -> list[Hint] | None:
    """The hints for a condition's known pixels or small image, or None if it has neither."""
    if condition.known is None or condition.missing is None:
        return None
    levels = torch.arange(NOTHING_KNOWN, device=condition.missing.device).view(-1, 1, 1)
    # Channel k is the fraction of each cell's pixels for which Haar level k is unknown. The last
    # channel stands for all coarser levels too, so it marks the holes.
    unknown = (condition.missing > levels).to(condition.known)
    filled = interpolated(condition.known - basis.centre, condition.missing < NOTHING_KNOWN)
    ones, hints = haar.pyramid(torch.ones_like(unknown[:1, :1])), []
    pyramid = basis.pyramid(filled + basis.centre)
    for k, (level, std) in enumerate(zip(pyramid, basis.std, strict=True)):
        this, above = (min(i, NOTHING_KNOWN - 1) for i in (k, k + 1))
        finer, unknown = unknown[:, this, None], halved(unknown)
        low, holes = unknown[:, above, None], unknown[:, -1:]
        masks = blocks.fold(1 - finer.movedim(1, -1)), 1 - torch.cat([low, holes], 1).movedim(1, -1)
        features = torch.cat([_features(level / std), *masks], -1)
        # A small image gives no details within its pixels, so estimate them by `smooth_bands`.
        planes = torch.stack(heads.smooth_bands(level[0], ones[k][0]))
        share, coupling = _unknown_part(finer)
        share = torch.cat([low[None], share]).maximum(LEAST_SPREAD / std)
        estimate = level + planes * (unknown[:, this, None] - holes)
        hints.append(Hint(estimate, share, coupling, features))
    return hints


def _unknown_part(unknown: Tensor) -> tuple[Tensor, Tensor]:
    """The `relative_std` and `coupling` of the details, given each finer cell's unknown fraction.

    It assumes that the cells have independent errors, with those fractions as standard deviations.
    """
    even = F.pad(unknown, (0, unknown.shape[3] % 2, 0, unknown.shape[2] % 2), "replicate")
    variance, covariances = (haar.split(even.square()) / 2).split([1, 3])
    coupling = covariances / variance.clamp(min=1e-6)
    return variance.sqrt() * _residual_share(coupling), coupling


def _residual_share(coupling: Tensor) -> Tensor:
    """The fraction of a detail's error that remains once its low band is known. It is never 0."""
    return (1 - 0.95 * coupling.square()).sqrt()


class Pairing(nn.Module):
    """Linear regression of each Haar band of x_0 on the same band of the paired input image.

    Attributes:
        basis: The basis and statistics of the input images.
        weights: The regression's coefficients, (levels, 4, channels of x_0, channels of the input).
        share: The standard deviation of its error, as a fraction of the band's.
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
            guess = weights[:, None].double() @ level.double().flatten(-2)  # as in `Basis.rotated`
            guess = guess.to(level).unflatten(-1, level.shape[-2:])
            share = share.expand(-1, len(given), -1, -1, -1)
            hints.append(
                Hint(guess, share, torch.zeros_like(share[1:, :, :1]), _features(level / std))
            )
        return hints

    def fit(self, basis: Basis, x_0: Tensor, given: Tensor) -> None:
        """Fit by ridge regression to a sample of pairs. `basis` must already be fitted to x_0."""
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
    """Combine both kinds of hint. The paired input's estimate counts where pixels are unknown."""
    return [
        Hint(
            a.estimate.lerp(b.estimate, a.relative_std),
            a.relative_std * b.relative_std,
            a.coupling,
            torch.cat([a.features, b.features], -1),
        )
        for a, b in zip(known, paired, strict=True)
    ]


def imposing(hints: list[Hint], inputs: Inputs) -> Callable[[Index, Prediction], Prediction]:
    """Return a function that corrects the predictions of a network that cannot read known pixels.

    The better a coefficient is known, the further its mixture moves to the Wiener estimate around
    the hint, and the narrower it gets. The result is still a mixture, with a monotone cdf.
    """
    size, std = inputs.x.shape[-2:], inputs.basis.coefficient_std()
    base = haar.lay_out([h.estimate for h in hints], size)
    noisy = haar.lay_out(inputs.pyramid, size)
    # Such a network does not use `coupling`, so undo the narrowing of the details that it allows.
    shares = (
        torch.cat([h.relative_std[:1], h.relative_std[1:] / _residual_share(h.coupling)])
        for h in hints
    )
    share = haar.lay_out(
        [x.expand_as(h.estimate) for x, h in zip(shares, hints, strict=True)], size
    )
    gain = (share * std) ** 2 / ((share * std) ** 2 + inputs.t**2)
    target, error = (1 - share) * base.lerp(noisy, gain), (1 - share) ** 2 * gain * inputs.t**2

    def impose(index: Index, p: Prediction) -> Prediction:
        left = share[index]
        mean = target[index].addcmul(left, p.mean)
        variance = error[index].addcmul(left**2, p.variance)
        return p._replace(mean=mean, offset=left * p.offset, variance=variance)

    return impose


def _features(level: Tensor) -> Tensor:
    return heads.bounded(level).permute(1, 3, 4, 0, 2).flatten(3)
