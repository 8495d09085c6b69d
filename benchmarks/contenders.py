"""The three generators of the comparison: how each is trained, and the ways to sample from it."""

import itertools
import math
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

import revgen
from revgen.core.devices import choose_device, has_fast_bfloat16
from revgen.images.model import BATCH_PIXELS
from revgen.networks.sizes import size_for


class Family(NamedTuple):
    """One curve of the plot.

    Attributes:
        sample: From n, the number of passes and the options, to n new uint8 images.
        passes: The numbers of passes to score.
        options: Each option's candidates, which are tuned for each number of passes.
        cpu_pixels: In each batch that it draws on a CPU.
    """

    name: str
    sample: Callable[..., Tensor]
    passes: tuple[int, ...]
    options: dict[str, tuple[Any, ...]]
    cpu_pixels: int = BATCH_PIXELS["cpu"]


def sampler_of(model: revgen.ImageModel) -> Callable[..., Tensor]:
    """A `Family.sample` for a model, which takes a new seed in each call."""
    seeds = itertools.count()
    return lambda n, steps, **options: model.sample(n, seed=next(seeds), steps=steps, **options)


def ours(source: dict[str, Any], minutes: float, folder: Path) -> list[Family]:
    """revgen, as a user trains it. It samples with the defaults that its run chose."""
    if (folder / "run.json").exists():
        revgen.train(resume=folder)  # A finished run is left as it is.
    else:
        revgen.train(**source, minutes=minutes, out=folder)
    sample = sampler_of(revgen.load(folder))
    return [
        Family("revgen", sample, (2, 4, 8), {}),
        Family("revgen, unguided", sample, (4,), {"guidance": (1,)}),
    ]


def denoiser(source: dict[str, Any], minutes: float, folder: Path) -> list[Family]:
    """revgen's network and optimiser, as an EDM denoiser."""
    from benchmarks.denoiser import SOLVERS, Denoiser

    data = revgen.ImageDataModule(**source)
    size = size_for(data.images.train.shape, choose_device().type, minutes, math.inf)
    untrained = Denoiser(data.new_model(size=size))
    model = _trained(revgen.ReversalModule(untrained, seed=data.seed), data, minutes, folder)
    options = {
        "solver": SOLVERS,
        "top": (4, 2, 8, 1),
        "bottom": (1, 2, 0.5),
        "guidance": (1.5, 1.25, 2, 1),
        "temperature": (1, 0.87, 0.75),
        "limit": (1, 0.5, 3),
        "mean_push": (1, 0, 2),
    }
    return [Family("denoiser", model.sample, (4, 6, 8, 16), options)]


def peer(source: dict[str, Any], minutes: float, folder: Path) -> list[Family]:
    """diffusers with Adam, under revgen's schedule of the learning rate and average of weights."""
    from benchmarks import unet

    model = trained_unet(source, minutes, folder)
    options = unet.OPTIONS | ({"guidance": (2, 1, 3, 5)} if model.classes else {})
    return [Family("diffusers", model.sample, (4, 10, 20), options, unet.CPU_PIXELS)]


def trained_unet(source: dict[str, Any], minutes: float, folder: Path) -> Any:
    """The peer's network, which is trained unless the folder has it."""
    from benchmarks import unet

    batch_size = unet.CPU_BATCH if choose_device().type == "cpu" else None
    data = revgen.ImageDataModule(**source, batch_size=batch_size)
    untrained = unet.UNet(data.images.train.shape[1:], data.new_model().frequencies)
    module = revgen.ReversalModule(untrained, unet.LEARNING_RATE, seed=data.seed, muon=False)
    return _trained(module, data, minutes, folder)


CONTENDERS = {"revgen": ours, "denoiser": denoiser, "diffusers": peer}


def _trained(
    module: revgen.ReversalModule, data: revgen.ImageDataModule, minutes: float, folder: Path
) -> nn.Module:
    """The averaged model. All its time goes on updates: it has no validation and no previews."""
    weights, device = folder / "weights.safetensors", choose_device()
    if not weights.exists():
        trainer = Trainer(
            accelerator=device.type,
            devices=1,
            precision="bf16-mixed" if has_fast_bfloat16(device) else "32-true",
            max_time=timedelta(minutes=minutes),
            limit_val_batches=0,
            barebones=True,
        )
        trainer.fit(module, data)
        print(f"{folder.name}: {trainer.global_step} updates", flush=True)
        folder.mkdir(exist_ok=True)
        state = module.average.state_dict()
        safetensors.torch.save_file({key: state[key].contiguous() for key in state}, weights)
    module.average.load_state_dict(safetensors.torch.load_file(weights))
    return module.average.eval().to(device)
