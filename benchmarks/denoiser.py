"""The strongest baseline: revgen's own layers as an EDM denoiser, with its usual solvers.

It keeps what helps the ladder and does not need a sampled value: the gated blocks, a Wiener filter
towards the smooth image, the features of saturated pixels, the clipped error, and the weak head for
guidance. It skips the mixtures and their inverse, so a pass is cheaper.
"""

import itertools
import math

import torch
from torch import Tensor, nn

from revgen.images.conditioner import LadderStart, corrected_wiener, wiener
from revgen.images.loss import WEAK_WEIGHT, clipped_error, stratified
from revgen.images.model import ImageModel
from revgen.images.pixels import as_bytes, as_states
from revgen.networks import blocks as network, haar
from revgen.networks.ladder import wiener_error

SOLVERS = ("DPM-Solver++", "SDE-DPM-Solver++", "Gaussian step")
LOG_NOISE_SPREAD = 1.3
FADE = 1.2
"""Guidance fades out, as revgen's does, over this range of log noise below the knee."""


def edm_levels(highest: float, lowest: float, steps: int) -> Tensor:
    """Falling noise levels, evenly spaced in their seventh root."""
    return torch.linspace(highest ** (1 / 7), lowest ** (1 / 7), steps) ** 7


class Denoiser(nn.Module):
    """Takes the encoder, the decoder's blocks and the data's statistics from an untrained model."""

    def __init__(self, model: ImageModel) -> None:
        super().__init__()
        self.ladder, self.shape, self.schedule = model.ladder, model.shape, model.schedule
        outputs = 4 * self.shape[0]
        self.heads, self.weak_heads = (
            nn.ModuleList(network.zero_linear(w, k * outputs) for w in self.ladder.widths)
            for k in (3, 1)
        )

    def forward(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of x_0 given x = x_0 + t n, and the weak head's."""
        ladder = self.ladder
        pyramid, skips = ladder.features(x, t, t, -1)
        h, low = skips[-1], None
        parts = zip(ladder.levels, pyramid, skips, self.heads, self.weak_heads, strict=True)
        for level, noisy, skip, head, weak_head in reversed(list(parts)):
            if low is not None:
                skip = skip + level.read_low(low[0], torch.zeros_like(low[0]))
                h = skip + network.unfold(level.up(h), level.grid)
            for rung in level.rungs:
                h = rung.block(h)
            out = torch.cat([network.planes(head, h), network.planes(weak_head, skip.detach())])
            *outputs, weak = network.unstack_bands(out.to(x), level.size).chunk(4, 1)
            log_snr = 2 * (level.std / t).log()
            smooth = 0 * noisy if low is None else haar.smooth(low[0].detach(), level.constant)
            mean, _ = corrected_wiener(noisy, t, log_snr, smooth, outputs)
            plain, error = wiener(noisy, t, log_snr, smooth)
            both = torch.stack([mean, plain + error * weak])
            if low is not None:
                both[..., : level.grid[0], : level.grid[1]] = low
            low = haar.merge(both)
        return ladder.finish(h, both[0], t), haar.from_luma_chroma(low[1]) + ladder.centre

    def loss(self, images: Tensor, generator: torch.Generator, labels: None) -> Tensor:
        """EDM's, with log-normal noise levels about the middle of the schedule, stratified."""
        x_0, place = as_states(images), stratified(len(images), generator)
        normal = torch.special.ndtri(place.clamp(1e-4, 1 - 1e-4)).view(-1, 1, 1, 1)
        noise = torch.randn(x_0.shape, generator=generator, device=x_0.device)
        middle = math.sqrt(self.schedule.lowest * self.schedule.knee)
        t = middle * (LOG_NOISE_SPREAD * normal).exp()
        mean, weak = self(x_0 + t * noise, t)
        errors = clipped_error(mean, x_0) ** 2 + WEAK_WEIGHT * clipped_error(weak, x_0) ** 2
        return (errors / wiener_error(self.ladder.spread, t) ** 2).mean()

    @torch.inference_mode()
    def sample(
        self, n: int, steps: int, solver: str, top: float, bottom: float, guidance: float = 1
    ) -> Tensor:
        """Levels fall as in EDM, from `top` knees of the schedule to `bottom` times its lowest."""
        knee = self.schedule.knee
        levels = edm_levels(top * knee, bottom * self.schedule.lowest, steps).tolist()
        # The start has each band's own spread, so it need not be very noisy.
        z = torch.randn(n, *self.shape, device=self.ladder.centre.device)
        x = LadderStart(self.ladder, levels[0]).decode(None, z) * math.hypot(1, levels[0])
        earlier = None
        for t, s in itertools.pairwise([*levels, 0]):
            mean, weak = self(x, x.new_full((1, 1, 1, 1), t))
            share = min(1, max(0, math.log(knee / t) / FADE))
            aim = mean = mean.lerp(weak, (1 - guidance) * share).clamp(-1, 1)
            if s and earlier and solver != "Gaussian step":
                aim = mean + (mean - earlier[0]) * math.log(t / s) / (2 * math.log(earlier[1] / t))
            kept = s / t if solver == "DPM-Solver++" else (s / t) ** 2
            fresh = math.sqrt(max(0, s**2 - (kept * t) ** 2))
            x = aim.lerp(x, kept) + fresh * torch.randn_like(x)
            earlier = mean, t
        return as_bytes(x)
