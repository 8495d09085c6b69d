"""The built-in model beside google/ddpm-cifar10-32, which has five times as many weights.

    python -m benchmarks.pretrained cifar10 --out compare/pretrained
    python -m benchmarks.pretrained --rates

The first command tunes the DDPM's solver for each number of passes, and takes hours without a GPU.
The second only times four passes of each model, on one CPU core. Both models run in bfloat16 where
the hardware has it.
"""

import argparse
import functools
import json
from pathlib import Path

import diffusers
import torch
from torch import Tensor

import revgen
from benchmarks import standings, unet
from benchmarks.compare import score_once
from benchmarks.contenders import Family, sampler_of
from benchmarks.judge import Judge
from benchmarks.pixels import as_bytes
from benchmarks.timing import report, seconds
from revgen.core.devices import choose_device, has_fast_bfloat16, reuse_freed_memory

DDPM = "google/ddpm-cifar10-32"
DDPM_OPTIONS = {
    "top": (8, 4, 25, "leading", "trailing"),
    "solver": tuple(unet.SOLVERS),
    "bottom": (0.12, 0.25, 0.06, 0.03),
}
TIMED = {"revgen": 256, "DDPM": 16}
"""The images in a timed call."""


def families(model: str, device: torch.device) -> list[Family]:
    """Both models, ready to sample on the device."""
    precision = "bfloat16" if has_fast_bfloat16(device) else "float32"
    network = diffusers.UNet2DModel.from_pretrained(DDPM, torch_dtype=getattr(torch, precision))
    network = network.to(device, memory_format=torch.channels_last)

    @torch.inference_mode()
    def sample(
        n: int, steps: int, solver: str = "DDIM", top: float | str = "leading", bottom: float = 0
    ) -> Tensor:
        # The schedulers' default process is the one that this model was trained with.
        scheduler = unet.solver_for({}, steps, solver, top, bottom, device)
        x = torch.randn(n, 3, 32, 32, device=device)
        for time in scheduler.timesteps:
            noise = network(x.to(network.dtype, memory_format=torch.channels_last), time).sample
            x = scheduler.step(noise.float(), time, x).prev_sample
        return as_bytes(x)

    ours = functools.partial(sampler_of(revgen.load(model, device)), precision=precision)
    return [Family("revgen", ours, (2, 4, 8), {}), Family("DDPM", sample, (4, 10), DDPM_OPTIONS)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", nargs="?", default="cifar10", help="that name, or a folder of it")
    parser.add_argument("--model", default="cifar10")
    parser.add_argument("--out", type=Path, default=Path("compare/pretrained"))
    parser.add_argument("--samples", type=int, default=2000, help="for each score")
    parser.add_argument("--rates", action="store_true")
    options = parser.parse_args()
    if options.rates:
        torch.set_num_threads(1)
        reuse_freed_memory()
        for name, sample, *_ in families(options.model, torch.device("cpu")):
            rate = TIMED[name] / seconds(functools.partial(sample, TIMED[name], 4), 1)
            report(f"{name}, at four passes", f"{rate:.1f} images/s")
        return

    (folder := options.out / "scores").mkdir(parents=True, exist_ok=True)
    judge = Judge(revgen.ImageDataModule(options.data).images, options.samples, options.out)
    for family in families(options.model, choose_device()):
        for passes in family.passes:
            score_once(judge, family, passes, 0, folder)
    rows = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    print(standings.table(judge.floor(), rows))


if __name__ == "__main__":
    main()
