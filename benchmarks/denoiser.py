"""The strongest baseline: revgen's own layers as an EDM denoiser, with its usual solvers.

It keeps what helps the ladder and does not need a sampled value: the blocks, a Wiener filter
towards the smooth image, the features of saturated pixels, the clipped error, and a small guide. It
skips the mixtures and their inverse, so a pass is cheaper.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from revgen.images.conditioner import GaussianStart
from revgen.images.guidance import COOLING, PUSH
from revgen.images.loss import clipped_error, stratified
from revgen.images.model import ImageModel
from revgen.images.pixels import as_bytes, as_states
from revgen.networks import haar, heads
from revgen.networks.blocks import zeroed
from revgen.networks.interface import Condition, Inputs
from revgen.training.module import GUIDE_EVERY

SOLVERS = ("DPM-Solver++", "SDE-DPM-Solver++", "Gaussian step")
LOG_NOISE_SPREAD = 1.3
FADE = 1.2
"""Guidance fades out, as revgen's does, over this range of log noise below the knee."""


def edm_levels(highest: float, lowest: float, steps: int) -> Tensor:
    """Falling noise levels, evenly spaced in their seventh root."""
    return torch.linspace(highest ** (1 / 7), lowest ** (1 / 7), steps) ** 7


class MeanLadder(nn.Module):
    """A ladder's encoder and decoder, with a head on each level for the means of its bands."""

    def __init__(self, ladder: Any) -> None:
        super().__init__()
        outputs, self.ladder = 3 * 4 * ladder.spec.shape[0], ladder
        widths = (level.encoder.width for level in ladder.levels)
        self.heads = nn.ModuleList(zeroed(nn.Linear(width, outputs)) for width in widths)

    def forward(self, inputs: Inputs) -> Tensor:
        """The mean of x_0 given x = x_0 + t n."""
        ladder, basis, t = self.ladder, inputs.basis, inputs.t
        skips = ladder.encode(inputs, context := ladder.context(inputs))
        h, bands = skips[-1], None
        for i, level in reversed(list(enumerate(ladder.levels))):
            noisy = inputs.pyramid[i]
            smooth = torch.zeros_like(noisy)
            if bands is not None:
                low = haar.merge(bands, level.grid)
                h = level.enter(skips[i], h, torch.stack([low, smooth[0]]), basis.std[i, 0])
                smooth = torch.stack(heads.smooth_bands(low.detach(), level.ones))
            for rung in level.rungs:
                h = rung.stack(h, context)
            out = heads.planes(self.heads[i], h).unflatten(0, (3, 4, -1)).transpose(2, 3).to(noisy)
            mean, _ = heads.corrected_wiener(noisy, t, inputs.shared["log_snr"][i], smooth, out)
            bands = mean if bands is None else torch.cat([low[None], mean[1:]])
        error = heads.wiener_error(basis.std[0], t)
        return basis.image(bands + error * ladder.correction(h, context))


class Denoiser(nn.Module):
    """Takes both networks and the data's statistics from an untrained model."""

    def __init__(self, model: ImageModel) -> None:
        super().__init__()
        self.basis, self.shape, self.schedule = model.basis, model.shape, model.schedule
        self.network, self.guide = MeanLadder(model.network), MeanLadder(model.guide)
        self.updates = 0

    def inputs(self, x: Tensor, t: Tensor) -> Inputs:
        no_class = Condition(torch.full((1,), -1, device=x.device))
        return Inputs(x, self.basis.pyramid(x), t, t, t, no_class, self.basis, {})

    def loss(self, images: Tensor, generator: torch.Generator, labels: None) -> Tensor:
        """The guide trains as often as revgen's does, and on as many images."""
        loss = self._loss(self.network, images, generator)
        if self.updates % GUIDE_EVERY == 0:
            loss = loss + self._loss(self.guide, images[::2], generator)
        self.updates += 1
        return loss

    def _loss(self, network: nn.Module, images: Tensor, generator: torch.Generator) -> Tensor:
        """EDM's, with log-normal noise levels about the middle of the schedule, stratified."""
        x_0 = as_states(images)
        place = stratified(torch.rand(len(x_0), 1, 1, 1, generator=generator, device=x_0.device))
        noise = torch.randn(x_0.shape, generator=generator, device=x_0.device)
        middle = math.sqrt(self.schedule.lowest * self.schedule.knee)
        t = middle * (LOG_NOISE_SPREAD * torch.special.ndtri(place.clamp(1e-4, 1 - 1e-4))).exp()
        error = clipped_error(network(self.inputs(x_0 + t * noise, t)), x_0)
        return (error / heads.wiener_error(self.basis.spread, t)).square().mean()

    @torch.inference_mode()
    def sample(
        self, n: int, steps: int, solver: str, top: float, bottom: float, guidance: float = 1
    ) -> Tensor:
        """Levels fall as in EDM, from `top` knees of the schedule to `bottom` times its lowest."""
        knee = self.schedule.knee
        levels = edm_levels(top * knee, bottom * self.schedule.lowest, steps).tolist()
        # The start has each band's own spread, so it need not be very noisy.
        z = torch.randn(n, *self.shape, device=self.basis.centre.device)
        x = GaussianStart(self.basis, levels[0]).decode(None, z) * math.hypot(1, levels[0])
        earlier = None
        for t, s in itertools.pairwise([*levels, 0]):
            mean = self.network(inputs := self.inputs(x, x.new_full((1, 1, 1, 1), t)))
            if push := PUSH * (guidance - 1) * min(1, max(0, math.log(knee / t) / FADE)):
                mean = mean.lerp(self.guide(inputs), -push)
            aim = mean = mean.clamp(-1, 1)
            if s and earlier and solver != "Gaussian step":
                aim = mean + (mean - earlier[0]) * math.log(t / s) / (2 * math.log(earlier[1] / t))
            kept = s / t if solver == "DPM-Solver++" else (s / t) ** 2
            fresh = math.sqrt(max(0, s**2 - (kept * t) ** 2)) * math.exp(COOLING * (1 - guidance))
            x = aim.lerp(x, kept) + fresh * torch.randn_like(x)
            earlier = mean, t
        return as_bytes(x)
