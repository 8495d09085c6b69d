"""The peer: diffusers' UNet2DModel, with its solvers.

It predicts v on the cosine schedule, and its solvers clip each estimate of the image. Time steps
are trailing, or for the solvers that take a list of them also EDM's, from `top` to `bottom`.
With classes it has classifier-free guidance, which doubles the cost of a pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.denoiser import drawn, edm_levels, hidden
from benchmarks.pixels import as_bytes, as_states
from revgen.images.loss import stratified

WIDTHS = (16, 32, 32)
LEARNING_RATE = 4e-3
CPU_BATCH = 16
CPU_PIXELS = 2**16
"""It samples fastest on a CPU in batches of this size."""
PROCESS = {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}
CLIP = {"thresholding": True, "sample_max_value": 1.0}
DPM = functools.partial(diffusers.DPMSolverMultistepScheduler, **CLIP)
SOLVERS = {
    "DPM-Solver++": DPM,
    "SDE-DPM-Solver++": functools.partial(DPM, algorithm_type="sde-dpmsolver++"),
    "UniPC": functools.partial(diffusers.UniPCMultistepScheduler, **CLIP),
    "DDIM": diffusers.DDIMScheduler,
}
OPTIONS = {
    "top": (8, 25, 80, "trailing"),
    "solver": tuple(SOLVERS),
    "bottom": (0.12, 0.04),
}


def solver_for(
    process: dict[str, Any], steps: int, solver: str, top: float | str, bottom: float, device: Any
) -> Any:
    """A scheduler with its time steps set. `top` is a noise level or the name of a spacing."""
    spacing = top if isinstance(top, str) else "trailing"
    scheduler = SOLVERS[solver](**process, timestep_spacing=spacing)
    if "DPM" in solver and not isinstance(top, str):
        levels = (1 / scheduler.alphas_cumprod - 1).sqrt()
        times = torch.searchsorted(levels, edm_levels(top, bottom, steps)).tolist()
        scheduler.set_timesteps(timesteps=times, device=device)
    else:
        scheduler.set_timesteps(steps, device)
    return scheduler


class UNet(nn.Module):
    """One residual block a level, and attention in the middle block only."""

    def __init__(
        self,
        shape: Sequence[int],
        frequencies: tuple[float, ...] = (),
        widths: Sequence[int] = WIDTHS,
    ) -> None:
        super().__init__()
        self.frequencies, self.classes = frequencies, len(frequencies)
        self.shape, self.process = tuple(shape), diffusers.DDPMScheduler(**PROCESS)
        self.network = diffusers.UNet2DModel(
            in_channels=shape[0],
            out_channels=shape[0],
            block_out_channels=tuple(widths),
            down_block_types=("DownBlock2D",) * len(widths),
            up_block_types=("UpBlock2D",) * len(widths),
            layers_per_block=1,
            norm_num_groups=4,
            attention_head_dim=32,
            num_class_embeds=self.classes + 1 if self.classes else None,
        ).to(memory_format=torch.channels_last)

    def forward(self, x: Tensor, times: Tensor, labels: Tensor | None = None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return self.network(x, times, None if labels is None else labels + 1).sample

    def loss(self, images: Tensor, generator: torch.Generator, labels: Tensor | None) -> Tensor:
        x_0, count = as_states(images), len(self.process)
        place = stratified(torch.rand(len(x_0), generator=generator, device=x_0.device))
        times = (place * count).long().clamp(max=count - 1)
        noise = torch.randn(x_0.shape, generator=generator, device=x_0.device)
        predicted = self(
            self.process.add_noise(x_0, noise, times), times, hidden(labels, generator)
        )
        return F.mse_loss(predicted, self.process.get_velocity(x_0, noise, times))

    @torch.inference_mode()
    def sample(
        self, n: int, steps: int, solver: str, top: float | str, bottom: float, guidance: float = 1
    ) -> Tensor:
        scheduler = solver_for(PROCESS, steps, solver, top, bottom, self.network.device)
        x = torch.randn(n, *self.shape, device=self.network.device)
        labels = drawn(self.frequencies, n, x.device)
        for time in scheduler.timesteps:
            velocity = self(x, time, labels)
            if labels is not None and guidance != 1:
                velocity = self(x, time, torch.full_like(labels, -1)).lerp(velocity, guidance)
            x = scheduler.step(velocity, time, x).prev_sample
        return as_bytes(x)
