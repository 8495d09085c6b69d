"""A network as a conditioner, which makes a whole coarse-to-fine reverse step in one pass.

Write X = x_0 + t n for the state at level t, rescaled. For a step of (1) from s up to t, with
1/tau^2 = 1/s^2 - 1/t^2,

    u = slope (X_next - y),    slope = sqrt(t^2 - s^2) / t^2,    y = x_0 + tau xi,

where xi is standard normal and independent of x_0 and X_next. The network predicts a mixture for
x_0, and adding tau^2 to its variances gives the law of y, hence of u. All of this holds for Haar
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
from revgen.networks.interface import Condition, Finish, Hint, Inputs

if TYPE_CHECKING:
    from revgen.images.model import ImageModel


class Levels(NamedTuple):
    """The constants of one step, or of another step for each image, as (1 or N, 1, 1, 1)."""

    s: Tensor
    t: Tensor
    slope: Tensor
    tau: Tensor

    @classmethod
    def of(cls, diffusion: Diffusion, like: Tensor) -> "Levels":
        """Those of a diffusion, in the type of `like` and on its device."""
        zero = like.new_zeros(1, 1, 1, 1)
        s, t = zero + diffusion.s, zero + diffusion.t
        slope = (t**2 - s**2).sqrt() / t**2
        return cls(s, t, slope, s / (slope * t))

    def inputs(
        self, basis: Basis, x_next: Tensor, condition: Condition, hints: list[Hint] | None
    ) -> Inputs:
        """A network's inputs for this step."""
        x = x_next * (1 + self.t**2).sqrt()
        return Inputs(x, basis.pyramid(x), self.s, self.t, self.tau, condition, basis, {}, hints)


class HaarConditioner(Conditioner):
    """A conditioner whose entries are the Haar coefficients of images (N, C, H, W)."""

    event_dims = 3
    basis: Basis

    def to_entries(self, u: Tensor) -> Tensor:
        return haar.transform(self.basis.turned(u))

    def from_entries(self, entries: Tensor) -> Tensor:
        return self.basis.turned(haar.inverse(entries), back=True)


class GaussianStart(HaarConditioner):
    """The law of the state at the highest level t: Gaussian, with each band's own spread."""

    def __init__(self, basis: Basis, t: float) -> None:
        self.basis, shrink = basis, (1 + t**2) ** -0.5
        mean = shrink * self.to_entries(basis.centre.expand(basis.shape))[None, None]
        scale = shrink * (basis.coefficient_std() ** 2 + t**2).sqrt()[None]
        self.law = Mixture(torch.zeros_like(mean), mean, scale)

    def groups(self, x_next: None) -> Groups[Law, None]:
        yield (...,), self.law

    def decode(self, x_next: Tensor | None, z: Tensor) -> Tensor:
        """The state, in the network's type and on its device, as the steps need it."""
        return super().decode(x_next, z.to(self.law.mean))


@dataclass
class NetworkConditioner(HaarConditioner):
    """A model's law of u for one step of the diffusion.

    Attributes:
        hints: What its network reads of the condition.
        imposed: The known part of the condition, if its network is not trained to read that.
    """

    model: "ImageModel"
    diffusion: Diffusion
    condition: Condition
    guidance: Guidance
    hints: list[Hint] | None = None
    imposed: list[Hint] | None = None

    def __post_init__(self) -> None:
        self.basis = self.model.basis

    def groups(self, x_next: Tensor) -> Groups[Law, Finish]:
        model, levels = self.model, Levels.of(self.diffusion, x_next)
        inputs, slope = levels.inputs(model.basis, x_next, self.condition, self.hints), levels.slope
        is_bounded = model.space.values.is_bounded
        predictions = guided(model.network, model.guide, inputs, self.guidance, is_bounded)
        noisy = haar.lay_out(inputs.pyramid, x_next.shape[-2:])
        scaled, gain = slope * noisy, slope**2  # u = scaled - slope y
        floor = functools.cache((gain * levels.tau**2).mul)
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
            scale = floor(temperature**2).addcmul(gain, p.variance, value=temperature**2).sqrt()
            if self.diffusion.s == 0:
                scale = scale * model.last_step_scales[index]
            u = yield index, Mixture(p.log_weight, mean, scale)
            y = noisy[index].addcdiv(u, slope, value=-1)


class DenoisingStep(ReverseStep[NetworkConditioner]):
    """The last step of ordinary sampling, which ends on a clean image in place of a noisy state."""

    def back(self, x_next: Tensor, z: Tensor) -> Tensor:
        """The mean of x_0 given the state that z leads to, from the same network pass.

        A network that is not autoregressive never sees that state, so gives the mean given x_next.
        """
        groups = self.conditioner.groups(x_next)
        return walk(groups, lambda index, law: law.decode(z[index]))(slice(None))
