"""Turns an image network into a conditioner: the distribution of a step's noise u given x_next.

Write X = x_0 + t n for the state at noise level t, without its rescaling. For a forward step from s
up to t, with 1/tau^2 = 1/s^2 - 1/t^2,

    u = slope (X_next - y),    slope = sqrt(t^2 - s^2) / t^2,    y = x_0 + tau xi,

where xi is standard normal and independent of x_0 and X_next. So drawing u is the same as drawing
y, a second noisy view of the image. The network predicts a Gaussian mixture for x_0, and adding
tau^2 to its variances gives the distribution of y, hence of u. All of this holds for Haar
coefficients as it does for pixels, because the basis is orthonormal.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from revgen.core.chain import ReverseStep
from revgen.core.diffusion import Diffusion
from revgen.core.mixture import Mixture
from revgen.core.walk import Conditioner, Groups, Law, walk
from revgen.images.guidance import Guidance, guided
from revgen.networks import haar
from revgen.networks.basis import Basis
from revgen.networks.hints import imposing
from revgen.networks.interface import Condition, FinalMean, Hint, Inputs

if TYPE_CHECKING:
    from revgen.images.model import ImageModel


class StepConstants(NamedTuple):
    """The constants of the formulas above: (1, 1, 1, 1), or (N, 1, 1, 1) with a step per image."""

    s: Tensor
    t: Tensor
    slope: Tensor
    tau: Tensor

    @classmethod
    def of(cls, diffusion: Diffusion, like: Tensor) -> "StepConstants":
        """Compute the constants of a forward step, with the dtype and device of `like`."""
        zero = like.new_zeros(1, 1, 1, 1)
        s, t = zero + diffusion.s, zero + diffusion.t
        slope = (t**2 - s**2).sqrt() / t**2
        return cls(s, t, slope, s / (slope * t))

    def inputs(
        self, basis: Basis, x_next: Tensor, condition: Condition, hints: list[Hint] | None
    ) -> Inputs:
        """Assemble the network's inputs for reversing this step from the state x_next."""
        x = x_next * (1 + self.t**2).sqrt()
        return Inputs(x, basis.pyramid(x), self.s, self.t, self.tau, condition, basis, {}, hints)


class HaarConditioner(Conditioner):
    """A conditioner whose entries are the Haar coefficients of images (N, C, H, W)."""

    event_dims = 3
    basis: Basis

    def to_entries(self, u: Tensor) -> Tensor:
        return haar.transform(self.basis.rotated(u))

    def from_entries(self, entries: Tensor) -> Tensor:
        return self.basis.rotated(haar.inverse(entries), back=True)


class GaussianStart(HaarConditioner):
    """The distribution that sampling starts from, at the highest noise level t.

    Its Haar coefficients are independent Gaussians, with the data's variance in each band plus t^2.
    """

    def __init__(self, basis: Basis, t: float) -> None:
        self.basis, shrink = basis, (1 + t**2) ** -0.5
        mean = shrink * self.to_entries(basis.centre.expand(basis.shape))[None, None]
        scale = shrink * (basis.coefficient_std() ** 2 + t**2).sqrt()[None]
        self.law = Mixture(torch.zeros_like(mean), mean, scale)

    def groups(self, x_next: None) -> Groups[Law, None]:
        yield (...,), self.law

    def decode(self, x_next: Tensor | None, z: Tensor) -> Tensor:
        """Map z to the starting state, with the network's dtype and device."""
        return super().decode(x_next, z.to(self.law.mean))


@dataclass
class NetworkConditioner(HaarConditioner):
    """A model's distribution of u for one step, computed in a single pass of its network.

    Attributes:
        hints: The image conditions that the network takes as inputs.
        imposed: The known pixels, if the network was not trained to read them. Its predictions are
            then corrected towards them afterwards.
    """

    model: "ImageModel"
    diffusion: Diffusion
    condition: Condition
    guidance: Guidance
    hints: list[Hint] | None = None
    imposed: list[Hint] | None = None

    def __post_init__(self) -> None:
        self.basis = self.model.basis

    def groups(self, x_next: Tensor) -> Groups[Law, FinalMean]:
        model, constants = self.model, StepConstants.of(self.diffusion, x_next)
        inputs = constants.inputs(model.basis, x_next, self.condition, self.hints)
        slope = constants.slope
        is_bounded = model.space.values.is_bounded
        predictions = guided(model.network, model.guide, inputs, self.guidance, is_bounded)
        noisy = haar.lay_out(inputs.pyramid, x_next.shape[-2:])
        scaled, gain = slope * noisy, slope**2  # u = scaled - slope y
        # The variance that xi adds to u. The cache computes it once for each temperature.
        noise_variance = functools.cache((gain * constants.tau**2).mul)
        impose = self.imposed and imposing(self.imposed, inputs)
        y: Any = None
        while True:
            try:
                index, (p, temperature) = predictions.send(y)
            except StopIteration as end:
                return end.value
            p = impose(index, p) if impose else p
            means = p.mean + p.offset if len(p.offset) > 1 else p.mean[None]
            mean = scaled[index].addcmul(slope, means, value=-1)
            factor = temperature**2
            scale = noise_variance(factor).addcmul(gain, p.variance, value=factor).sqrt()
            if self.diffusion.s == 0:
                scale = scale * model.last_step_scales[index]
            u = yield index, Mixture(p.log_weight, mean, scale)
            y = noisy[index].addcdiv(u, slope, value=-1)


class DenoisingStep(ReverseStep[NetworkConditioner]):
    """The last step of ordinary sampling, which returns a clean image instead of a noisy state."""

    def back(self, x_next: Tensor, z: Tensor) -> Tensor:
        """Draw the next state from z, and return the mean of x_0 given it, all in one pass.

        A network that is not autoregressive never sees that state, and returns the mean given
        x_next instead.
        """
        groups = self.conditioner.groups(x_next)
        return walk(groups, lambda index, law: law.decode(z[index]))(slice(None))
