"""The settings of sampling, and the chain that they describe."""

import dataclasses
import itertools
from typing import TYPE_CHECKING, cast

import torch

from revgen.core.chain import Chain, ReverseStep
from revgen.core.devices import PRECISIONS
from revgen.core.diffusion import DEFAULT_STEPS, Diffusion
from revgen.errors import RevgenError, check_choice, check_integer, check_number
from revgen.images.conditioner import GaussianStart, NetworkConditioner
from revgen.images.guidance import Guidance
from revgen.networks.hints import of_known
from revgen.networks.interface import Condition

if TYPE_CHECKING:
    from revgen.images.model import ImageModel

GUIDANCE = 1.5
MAX_STEPS = 256


@dataclasses.dataclass
class Sampling:
    """How noise becomes images.

    Attributes:
        steps: Network passes. Training covers 2 to 16, or 32 if it was for likelihood.
        guidance: 1 is the calibrated model. The default is 1.5, or 1 with `exact`.
        exact: Run the unmodified chain, with one more pass for the step down to the image.
            Otherwise that step is replaced by its mean, which the pass before yields.
        precision: Of the network, "float32" or "bfloat16". The cdf is always in float32.
        class_guidance: How far to push images towards their classes, at twice the passes.
    """

    steps: int = DEFAULT_STEPS
    guidance: float | None = None
    exact: bool = False
    precision: str = "float32"
    class_guidance: float = 0.0

    def __post_init__(self) -> None:
        check_integer("steps", self.steps, 1, MAX_STEPS)
        check_choice("exact", self.exact, (True, False))
        check_choice("precision", self.precision, PRECISIONS)
        if self.guidance is None:
            self.guidance = 1.0 if self.exact else GUIDANCE
        check_number("guidance", self.guidance, 0, 10)
        check_number("class_guidance", self.class_guidance, 0, 10)
        if self.exact and (self.guidance != 1 or self.class_guidance):
            raise RevgenError(
                "The exact chain has no guidance. Leave out either guidance or exact."
            )

    def chain(self, model: "ImageModel", condition: Condition) -> Chain[NetworkConditioner]:
        """A model's reverse steps under a condition."""
        hints = model.hints(condition)
        imposed = None if model.spec.reads_known else of_known(model.basis, condition)
        times = torch.arange(self.steps + 1, dtype=torch.float64, device="cpu") / self.steps
        levels, steps = ([0.0] if self.exact else []) + model.schedule(times).tolist(), []
        for k, diffusion in enumerate(itertools.starmap(Diffusion, itertools.pairwise(levels))):
            settings = cast(float, self.guidance), self.class_guidance, model.guide is not None
            guidance = Guidance.at(k / self.steps, *settings)
            law = NetworkConditioner(model, diffusion, condition, guidance, hints, imposed)
            steps.append(ReverseStep(diffusion, law))
        return Chain(tuple(steps), GaussianStart(model.basis, levels[-1]))
