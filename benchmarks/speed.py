"""The sampler's speed and memory, each beside its target. Only --memory needs Hydra.

    python -m benchmarks.speed [MODEL]

It runs on a GPU if there is one. Without MODEL, it first trains on the demo for a minute.
The comparison with zuko needs `pip install zuko`, which is pure Python.
"""

import argparse
import functools
import importlib.util
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

import revgen
from benchmarks.timing import eager_sample, report, seconds
from revgen.core.devices import reuse_freed_memory
from revgen.core.mixture import Mixture

Problem = tuple[Mixture, Tensor]


def model_problems(model: revgen.ImageModel, n: int) -> list[Problem]:
    """Every mixture that is inverted in drawing n images, less the Gaussian first state."""
    with mock.patch.object(Mixture, "decode", autospec=True, side_effect=Mixture.decode) as spy:
        eager_sample(model, n)
    return [call.args for call in spy.call_args_list[1:]]


def random_problem(device: torch.device, components: int, n: int) -> Problem:
    """Separate modes of unlike scales, which take more steps than a model's mixtures."""
    logits, mean, log_scale = torch.randn(3, components, n, device=device)
    law = Mixture(logits.log_softmax(0), mean, (0.5 * log_scale - 0.7).exp())
    return law, torch.randn(n, device=device)


def against_zuko(name: str, problems: list[Problem], target: str) -> None:
    """zuko bisects 25 times. It gets the cheapest form of the cdf, which loses the tails."""
    from zuko.transforms import MonotonicTransform

    def bisect(law: Mixture, z: Tensor) -> Tensor:
        weight, gain = law.log_weight.exp(), math.sqrt(0.5) / law.scale

        def signed_cdf(u: Tensor) -> Tensor:  # 2 F(u) - 1
            return (u - law.mean).mul_(gain).erf_().mul_(weight).sum(0)

        return MonotonicTransform(signed_cdf).inv(torch.erf(z * math.sqrt(0.5)))

    def bisect_z(law: Mixture, z: Tensor) -> Tensor:
        return MonotonicTransform(law.encode).inv(z)

    def solve_all(solve: Callable[[Mixture, Tensor], Tensor]) -> list[Tensor]:
        return [solve(law, z) for law, z in problems]

    ours = seconds(functools.partial(solve_all, Mixture.decode))
    report(f"Inverse, {name}", f"{sum(z.numel() for _, z in problems) / ours / 1e6:.1f} million/s")
    for label, peer in ("the same log-space cdf", bisect_z), ("a plain erf cdf", bisect):
        ratio = seconds(functools.partial(solve_all, peer), 3) / ours
        report(f"  against zuko's bisection of {label}", f"{ratio:.1f} times", target)


def peak_megabytes(*arguments: str) -> float:
    """The peak resident memory of a command of revgen's.

    A small process starts it, because a child's peak counts the size of its parent.
    """
    launcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, "-m", "revgen", *arguments]
    return int(subprocess.check_output(command)) / 1024


def sampler(model: revgen.ImageModel) -> None:
    on_gpu = model.device.type == "cuda"
    batch = 2048 if on_gpu else 128
    problems = model_problems(model, batch)
    if importlib.util.find_spec("zuko"):
        target = f"target {20 if on_gpu else 5}"
        against_zuko(f"the model's mixtures at batch {batch}", problems, target)
        for components in 3, 8:
            problem = random_problem(model.device, components, 2**20)
            against_zuko(f"random mixtures of {components}", [problem], target)
    else:
        print("zuko is not installed, so the inverse is not compared with it.")

    eager = functools.partial(eager_sample, model, batch)
    share = seconds(lambda: [law.decode(z) for law, z in problems]) / seconds(eager)
    report("The inverse's share of eager sampling", f"{share:.0%}")
    for n in 1, 16, 8 * batch:
        for precision in ("float32", "bfloat16") if on_gpu else ("float32",):
            rate = n / seconds(functools.partial(model.sample, n, precision=precision), 3)
            report(f"model.sample({n}), {precision}", f"{rate:,.0f} images/s")


def memory(folder: Path, scratch: Path) -> None:
    for n in 1000, 50_000:
        peak = peak_megabytes("sample", f"model={folder}", f"n={n}", f"out={scratch / str(n)}")
        report(f"Peak memory of revgen sample n={n}", f"{peak:.0f} MB", "target: no growth")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--memory", action="store_true", help="also draw 50,000 images")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.model or Path(scratch, "run")).resolve()
        model = revgen.load(folder) if options.model else revgen.train(minutes=1, out=folder)
        gpu = model.device.type == "cuda"
        machine = torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads"
        print(f"\n{machine}, torch {torch.__version__}, images {model.shape}")
        sampler(model)
        if options.memory:
            memory(folder, Path(scratch))


if __name__ == "__main__":
    reuse_freed_memory()  # as the commands do
    main()
