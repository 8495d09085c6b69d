"""The strongest baseline: revgen's own layers as an EDM denoiser, with its usual solvers.

It keeps what helps the ladder and does not need a sampled value: the blocks, a Wiener filter
towards the smooth image, the features of saturated pixels, the clipped error, drawn classes,
and the same guide with the same limits and temperatures. It has no mixtures and no feedback of
drawn values, so a pass is cheaper.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.pixels import as_bytes, as_states
from revgen.images.conditioner import GaussianStart
from revgen.images.guidance import MEAN_PUSH, rule_of, shifted
from revgen.images.loss import NULL_SHARE, clipped_error, stratified
from revgen.images.model import ImageModel
from revgen.networks import haar, heads
from revgen.networks.blocks import zeroed
from revgen.networks.interface import Condition, Inputs
from revgen.training.module import GUIDE_EVERY

SOLVERS = ("DPM-Solver++", "SDE-DPM-Solver++", "Gaussian step")
LOG_NOISE_SPREAD = 1.3


def edm_levels(highest: float, lowest: float, steps: int) -> Tensor:
    """Falling noise levels, evenly spaced in their seventh root."""
    return torch.linspace(highest ** (1 / 7), lowest ** (1 / 7), steps) ** 7


def hidden(labels: Tensor | None, generator: torch.Generator) -> Tensor | None:
    """The labels, with as many replaced by the null class, -1, as in revgen's training."""
    if labels is None:
        return None
    coins = torch.rand(len(labels), generator=generator, device=labels.device)
    return labels.masked_fill(coins < NULL_SHARE, -1)


def drawn(frequencies: tuple[float, ...], n: int, device: torch.device) -> Tensor | None:
    """n classes by their frequencies, if there are classes."""
    return torch.tensor(frequencies).multinomial(n, True).to(device) if frequencies else None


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
        skips = ladder.run_encoder(inputs, context := ladder.context(inputs))
        h, bands = skips[-1], None
        for i, level in reversed(list(enumerate(ladder.levels))):
            noisy = inputs.pyramid[i]
            smooth = torch.zeros_like(noisy)
            if bands is not None:
                low = haar.merge(bands, level.grid)
                h = level.decoder_input(skips[i], h, torch.stack([low, smooth[0]]), basis.std[i, 0])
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
        self.classes, self.frequencies, self.updates = model.classes, model.frequencies, 0

    def inputs(self, x: Tensor, t: Tensor, labels: Tensor | None) -> Inputs:
        condition = Condition(torch.full((1,), -1, device=x.device) if labels is None else labels)
        return Inputs(x, self.basis.pyramid(x), t, t, t, condition, self.basis, {})

    def loss(self, images: Tensor, generator: torch.Generator, labels: Tensor | None) -> Tensor:
        """The guide trains as often as revgen's does, and on as many images."""
        labels = hidden(labels, generator)
        loss = self._loss(self.network, images, generator, labels)
        if self.updates % GUIDE_EVERY == 0:
            loss = loss + self._loss(self.guide, images[::2], generator, None)
        self.updates += 1
        return loss

    def _loss(
        self, network: nn.Module, images: Tensor, generator: torch.Generator, labels: Any
    ) -> Tensor:
        """EDM's, with log-normal noise levels about the middle of the schedule, stratified."""
        x_0 = as_states(images)
        place = stratified(torch.rand(len(x_0), 1, 1, 1, generator=generator, device=x_0.device))
        noise = torch.randn(x_0.shape, generator=generator, device=x_0.device)
        middle = math.sqrt(self.schedule.lowest * self.schedule.knee)
        t = middle * (LOG_NOISE_SPREAD * torch.special.ndtri(place.clamp(1e-4, 1 - 1e-4))).exp()
        error = clipped_error(network(self.inputs(x_0 + t * noise, t, labels)), x_0)
        return (error / heads.wiener_error(self.basis.spread, t)).square().mean()

    @torch.inference_mode()
    def sample(
        self,
        n: int,
        steps: int,
        solver: str,
        top: float,
        bottom: float,
        guidance: float,
        temperature: float,
        limit: float,
        mean_push: float,
    ) -> Tensor:
        """The noise falls as in EDM, from `top` knees of the schedule to `bottom` lowest levels.

        `limit` and `mean_push` are factors on revgen's constants for guidance.
        """
        basis, schedule = self.basis, self.schedule
        sigmas = edm_levels(top * schedule.knee, bottom * schedule.lowest, steps).tolist()
        # The start has each band's own spread, so it need not be very noisy.
        z = torch.randn(n, *self.shape, device=basis.centre.device)
        x = GaussianStart(basis, sigmas[0]).decode(None, z) * math.hypot(1, sigmas[0])
        labels, earlier, cooling = drawn(self.frequencies, n, x.device), None, torch.ones_like(x[0])
        for level, _, channels, place in haar.groups(self.shape):
            cooling[channels, place[0], place[1]] = temperature ** rule_of(level, channels).cooling
        for t, s in itertools.pairwise([*sigmas, 0]):
            mean = self.network(inputs := self.inputs(x, x.new_full((1, 1, 1, 1), t), labels))
            if guidance != 1:
                weak = self.guide(inputs)
                if s:
                    mean = mean + (guidance - 1) * self._shift(mean - weak, s, t, limit)
                else:
                    gap = mean.clamp(-1, 1) - weak.clamp(-1, 1)
                    mean = mean + (guidance - 1) * mean_push * MEAN_PUSH * gap
            aim = mean = mean.clamp(-1, 1)
            if s and earlier and solver != "Gaussian step":
                aim = mean + (mean - earlier[0]) * math.log(t / s) / (2 * math.log(earlier[1] / t))
            kept = s / t if solver == "DPM-Solver++" else (s / t) ** 2
            x, earlier = aim.lerp(x, kept), (mean, t)
            if fresh := math.sqrt(max(0, s**2 - (kept * t) ** 2)):
                x = x + fresh * (basis.inverse(cooling * torch.randn_like(x)) - basis.centre)
        return as_bytes(x)

    def _shift(self, gap: Tensor, s: float, t: float, limit: float) -> Tensor:
        """revgen's limited shift. The Wiener filter's error stands in for a predicted variance."""
        basis = self.basis
        error = heads.wiener_error(basis.coefficient_std(), gap.new_full((), t))
        gap, variance = basis.transform(gap + basis.centre), error**2 + 1 / (s**-2 - t**-2)
        for level, _, channels, place in haar.groups(self.shape):
            index, most = (..., channels, *place), limit * rule_of(level, channels).limit
            gap[index] = shifted(0 * gap[index], gap[index], variance[index], 1, most)
        return basis.inverse(gap) - basis.centre
