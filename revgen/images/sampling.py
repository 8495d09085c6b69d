"""The settings of sampling, and the chain of reverse steps that they build for a model."""

import dataclasses
import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from revgen.core.chain import Chain, ReverseStep
from revgen.core.devices import arithmetic
from revgen.core.diffusion import Diffusion
from revgen.errors import RevgenError
from revgen.images.conditioner import DenoisingStep, GaussianStart, NetworkConditioner
from revgen.images.guidance import Guidance
from revgen.networks.hints import of_known
from revgen.networks.interface import Condition
from revgen.networks.smoothing import interpolated
from revgen.settings import GuidanceSettings, SamplingSettings

if TYPE_CHECKING:
    from revgen.images.model import ImageModel


@dataclasses.dataclass(frozen=True)
class Defaults:
    """A model's default guidance and temperature. A run chooses them when it ends."""

    guidance: float = 1.375
    temperature: float = 0.9

    def __post_init__(self) -> None:
        GuidanceSettings(**vars(self))  # This checks the ranges.

    def temperature_for(self, guidance: float) -> float:
        """The temperature that suits another guidance. It is 1 when guidance is off.

        Guidance adds contrast and a lower temperature removes it, so the two move together.
        """
        if self.guidance == 1:
            return self.temperature if guidance == 1 else 1.0
        return max(0.5, min(2, self.temperature ** ((guidance - 1) / (self.guidance - 1))))


class Sampling(SamplingSettings):
    """Validated settings of sampling, with methods that build a model's chain and run it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exact and ({self.guidance, self.temperature} - {None, 1} or self.class_guidance):
            raise RevgenError(
                "The exact chain has no guidance and no temperature. Leave out those, or exact."
            )

    def resolved(self, model: "ImageModel") -> dict[str, Any]:
        """The guidance and the temperature, with the model's defaults for those left out."""
        defaults = Defaults(1, 1) if self.exact else model.defaults
        guidance = defaults.guidance if self.guidance is None else self.guidance
        temperature = self.temperature or defaults.temperature_for(guidance)
        return {"guidance": guidance, "temperature": temperature}

    def chain(
        self, model: "ImageModel", condition: Condition, denoises: bool = False
    ) -> Chain[NetworkConditioner]:
        """Build the model's reverse steps under a condition.

        With `denoises`, a chain that is not exact returns the final mean, as `sample` does.
        """
        hints, (guidance, temperature) = model.hints(condition), self.resolved(model).values()
        imposed = None if model.spec.reads_known else of_known(model.basis, condition)
        strengths = Guidance(guidance - 1, self.class_guidance, temperature)
        times = torch.arange(self.steps + 1, dtype=torch.float64, device="cpu") / self.steps
        sigmas, steps = ([0.0] if self.exact else []) + model.schedule(times).tolist(), []
        for k, diffusion in enumerate(itertools.starmap(Diffusion, itertools.pairwise(sigmas))):
            if model.guide is None:
                of_step = strengths.for_format_1(k / self.steps)
            else:
                of_step = strengths.for_chain(self.steps) if k else strengths
            conditioner = NetworkConditioner(model, diffusion, condition, of_step, hints, imposed)
            is_last = k == 0 and denoises and not self.exact
            steps.append((DenoisingStep if is_last else ReverseStep)(diffusion, conditioner))
        return Chain(steps, GaussianStart(model.basis, sigmas[-1]))

    def render(self, model: "ImageModel", z: Tensor, condition: Condition) -> Tensor:
        """Generate clean states (N, C, H, W) from z = Phi^-1(v), (N, blocks, C, H, W)."""
        with arithmetic(model.device, self.precision):
            chain = self.chain(model, condition, denoises=True)
            return _without_seams(chain.decode(z.unbind(1)), condition)

    def states(self, model: "ImageModel", z: Tensor, condition: Condition) -> list[Tensor]:
        """The `steps + 1` noisy states that `render` passes through, followed by its result."""
        with arithmetic(model.device, self.precision):
            chain = self.chain(model, condition)
            *found, x = chain.states(z.unbind(1))
            if not self.exact:  # Repeat the last pass, this time for the mean of the image.
                found.append(x)
                x = DenoisingStep(chain[0].system, chain[0].conditioner).back(found[-2], z[:, -1])
            return [*found, _without_seams(x, condition)]


def _without_seams(x: Tensor, condition: Condition) -> Tensor:
    """Remove the error on the known pixels, and its smooth continuation into the holes."""
    if condition.known is None or condition.missing is None:
        return x
    return x + interpolated(condition.known - x, condition.missing == 0)
