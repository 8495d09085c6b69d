"""The parts of `benchmarks.gpu`. Each yields rows of its table as it measures them."""

import contextlib
import functools
import io
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch import Tensor

import revgen
from benchmarks.pixels import as_bytes, as_states
from benchmarks.timing import eager_sample, seconds
from revgen.core.devices import choose_device, has_fast_bfloat16
from revgen.evaluation.display import grid

Rows = Iterator[tuple[str, str, str]]
WARM_UP = 12
"""Updates that are not timed. They choose kernels, record and compile."""


class Scale(NamedTuple):
    """How large the work is. `timed` and `trained` are seconds."""

    device: str
    side: int
    model: dict[str, Any]
    batch: int
    samples: int
    timed: float
    trained: float


FULL = Scale("cuda", 32, {"size": "base"}, 256, 16384, 6, 30)
REHEARSAL = Scale("cpu", 8, {"widths": [16]}, 8, 32, 0.3, 0.5)


class Stopwatch(Callback):
    """Times the updates after the warm-up, and stops them once `limit` seconds have passed."""

    def __init__(self, limit: float) -> None:
        self.limit, self.made, self.start = limit, time.perf_counter(), 0.0
        self.ready = self.rate = 0.0

    def tick(self, updates: int) -> bool:
        """Call it after each update. It says whether to stop."""
        if updates == WARM_UP:
            self.start = _now()
            self.ready = self.start - self.made
        if updates > WARM_UP and time.perf_counter() - self.start > self.limit:
            self.rate = (updates - WARM_UP) / (_now() - self.start)
        return self.rate > 0

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trainer.should_stop = self.tick(trainer.global_step)
        if trainer.should_stop and module.replay:
            graphs = module.gradients.compute, *module.optimizer.graphs.values()
            compiles = bool(module.compile_blocks)
            if not all(graph.replays for graph in graphs) or graphs[0].compiles != compiles:
                raise RuntimeError("The updates were not replayed as asked. See the log.")


def tests(scale: Scale, data: str, out: Path) -> Rows:
    import pytest

    device = choose_device(scale.device)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "A rehearsal on the CPU"
    yield "Device", f"{name}, torch {torch.__version__}", ""
    with contextlib.redirect_stdout(report := io.StringIO()):
        status = pytest.main(["-q", "-m", "gpu", "-p", "no:cacheprovider", "tests/test_gpu.py"])
    print(report.getvalue())
    yield "The GPU tests", report.getvalue().splitlines()[-1], "all pass"
    if status:
        raise SystemExit("Some tests failed. See the log.")


def updates(scale: Scale, data: str, out: Path) -> Rows:
    model, eager = _train(scale, data, scale.timed, replay=False)
    yield "Weights", f"{_weights(model) / 1e6:.1f} million", ""
    yield "Eager training", f"{scale.batch * eager.rate:,.0f} images/s", ""
    _, replayed = _train(scale, data, scale.timed, compile_blocks=False)
    yield "Replayed training", f"{scale.batch * replayed.rate:,.0f} images/s", "10,000"
    yield "Replayed against eager training", f"{replayed.rate / eager.rate:.1f} times", "3"


def compiled(scale: Scale, data: str, out: Path) -> Rows:
    _, watch = _train(scale, data, scale.timed, compile_blocks=True)
    yield "Replayed training, compiled", f"{scale.batch * watch.rate:,.0f} images/s", "10,000"
    yield "Time to compile and record", f"{watch.ready:.0f} s", ""


def sampling(scale: Scale, data: str, out: Path) -> Rows:
    model = _data(scale, data).new_model(**scale.model).requires_grad_(False).to(scale.device)
    for weight in model.parameters():  # A new model's mixtures would be too easy to invert.
        weight += 0.01 * torch.randn_like(weight)
    for precision in "bfloat16", "float32":
        draw = functools.partial(model.sample, precision=precision)
        eager = functools.partial(eager_sample, model, precision=precision)
        draw(16)  # The next call records.
        few, slow = seconds(functools.partial(draw, 16)), seconds(functools.partial(eager, 16), 3)
        yield f"16 samples in {precision}", f"{1000 * few:.1f} ms", "15 ms"
        yield f"The same, eager, in {precision}", f"{1000 * slow:.1f} ms", ""
        rate = scale.samples / seconds(functools.partial(draw, scale.samples), 1)
        yield f"Sampling at four passes in {precision}", f"{rate:,.0f} images/s", "15,000"
        n = min(scale.samples, model.batch_size)
        rate = n / seconds(functools.partial(eager, n), 1)
        yield f"The same, eager, in {precision}", f"{rate:,.0f} images/s", ""


def side_by_side(scale: Scale, data: str, out: Path) -> Rows:
    model, ours = _train(scale, data, scale.trained, compile_blocks=False)
    grid(model.to(scale.device).sample(64)).save(out / "revgen.png")
    yield f"revgen, trained for {scale.trained} s", f"{scale.batch * ours.rate:,.0f} images/s", ""

    unet = _unet_of(_weights(model), scale.side).to(scale.device)
    theirs, sample = _train_as_the_example(unet, scale, data)
    grid(sample(64)).save(out / "diffusers.png")
    name = f"diffusers' UNet of {_weights(unet) / 1e6:.1f} million weights, trained as long"
    yield name, f"{scale.batch * theirs.rate:,.0f} images/s", ""
    yield "Training against diffusers", f"{ours.rate / theirs.rate:.1f} times", "2"
    n = min(scale.samples, model.batch_size)
    draw = functools.partial(model.sample, n, precision="bfloat16")
    draw()  # The next call records.
    ratio = seconds(functools.partial(sample, n), 1) / seconds(draw, 1)
    yield "Sampling against diffusers, at four passes in bfloat16", f"{ratio:.1f} times", ""


def _data(scale: Scale, data: str) -> revgen.ImageDataModule:
    return revgen.ImageDataModule(
        data, size=scale.side, channels=3, labels=False, batch_size=scale.batch
    )


def _train(scale: Scale, data: str, limit: float, **options: Any) -> tuple[Any, Stopwatch]:
    """revgen under Lightning, with its data module."""
    images = _data(scale, data)
    module = revgen.ReversalModule(images.new_model(**scale.model), lr=0.003, **options)
    Trainer(
        accelerator=scale.device,
        devices=1,
        precision="bf16-mixed" if has_fast_bfloat16(choose_device(scale.device)) else "32-true",
        max_epochs=-1,
        limit_val_batches=0,
        callbacks=[watch := Stopwatch(limit)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, images)
    return module.average, watch


def _unet_of(weights: int, side: int) -> Any:
    """The UNet of DDPM's CIFAR-10 model, at the width that comes nearest to so many weights."""
    from diffusers import UNet2DModel

    def build(width: int) -> Any:
        return UNet2DModel(
            side,
            block_out_channels=(width, 2 * width, 2 * width, 2 * width),
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=None,
            norm_num_groups=8,
        )

    with torch.device("meta"):
        unit = _weights(build(64)) / 64**2
    return build(8 * max(1, round((weights / unit) ** 0.5 / 8)))


def _train_as_the_example(
    unet: Any, scale: Scale, data: str
) -> tuple[Stopwatch, Callable[[int], Tensor]]:
    """The recipe of diffusers' script for unconditional training, with its EMA and in bfloat16.

    The images are on the device already, which spares it the script's data loader.
    """
    import diffusers

    device = torch.device(scale.device)
    mixed = functools.partial(
        torch.autocast, device.type, torch.bfloat16, has_fast_bfloat16(device)
    )
    images = torch.tensor(_data(scale, data).images.train[:50_000]).to(device)
    process, optimizer = diffusers.DDPMScheduler(), torch.optim.AdamW(unet.parameters(), 1e-4)
    average = diffusers.EMAModel(unet.parameters(), use_ema_warmup=True, power=0.75)
    watch = Stopwatch(scale.trained)
    for update in itertools.count(1):
        x_0 = as_states(images[torch.randint(len(images), (scale.batch,), device=device)])
        noise, times = torch.randn_like(x_0), torch.randint(1000, (len(x_0),), device=device)
        with mixed():
            predicted = unet(process.add_noise(x_0, noise, times), times).sample
        (loss := F.mse_loss(predicted.float(), noise)).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(unet.parameters())
        loss.item()  # The script shows it after every update.
        if watch.tick(update):
            break
    average.copy_to(unet.parameters())

    @torch.inference_mode()
    def sample(n: int) -> Tensor:
        solver = diffusers.DDIMScheduler(timestep_spacing="trailing")
        solver.set_timesteps(4)
        x = torch.randn(n, *images.shape[1:], device=device)
        for step in solver.timesteps:
            with mixed():
                predicted = unet(x, step).sample
            x = solver.step(predicted.float(), step, x).prev_sample
        return as_bytes(x)

    return watch, sample


def _weights(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
