"""The time of every command and public function, on a small and on a large input.

    python -m benchmarks.interfaces [commands] [images] [vectors]

Commands are timed with their start-up, once Python has compiled and cached the imports.
The images are noise, at sizes that nothing was tuned to.
"""

import contextlib
import functools
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.distributions import Laplace

import revgen
from benchmarks.timing import seconds
from revgen.core.devices import reuse_freed_memory

Calls = dict[str, Callable[[], Any]]
IMAGES = {"small": (16, 20, 24), "large": (24, 72, 88)}
POINTS = {"small": 600, "large": 100_000}
UPDATES = 5
FRESH = (f"out{number}" for number in itertools.count())


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def write_images(size: str) -> np.ndarray:
    """A folder of that name, with two classes. Returns its images."""
    n, height, width = IMAGES[size]
    images = np.random.default_rng(0).integers(256, size=(n, height, width, 3), dtype=np.uint8)
    for i, image in enumerate(images):
        (folder := Path(size, "ab"[i % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i}.png")
    return images.transpose(0, 3, 1, 2)


def commands(size: str) -> Calls:
    n, model = len(write_images(size)), f"model=run_{size}"
    lines = {
        "--help": "--help",
        "data": f"data data.path={size}",
        f"train, {UPDATES} updates": f"train data.path={size} trainer.max_steps={UPDATES} "
        f"previews=0 out=run_{size}",
        "sample": f"sample {model} n={n}",
        "evaluate features=none": f"evaluate {model} n={n} features=none",
        "encode": f"encode {model} images={size} out=codes_{size}",
        "decode": f"decode codes=codes_{size}",
        "vary": f"vary {model} images={size} n=1",
        "inpaint extend=8": f"inpaint {model} images={size} extend=8",
        "upscale factor=2": f"upscale {model} images={size} factor=2",
        "interpolate": f"interpolate {model} images={size}/a/0.png to={size}/b/1.png n={n}",
        "paper, 2 and 20 updates": f"paper updates={2 if size == 'small' else 20}",
    }
    return {"python -c 'import torch'": functools.partial(python, "-c", "import torch")} | {
        f"revgen {name}": functools.partial(python, "-m", "revgen", *line.split())
        for name, line in lines.items()
    }


def images(size: str) -> Calls:
    x = write_images(size)
    n, model = len(x), revgen.ImageModel.for_images(x).requires_grad_(False)
    model.save(saved := next(FRESH))
    z, v = model.encode(x), torch.rand(n, *model.noise_shape())
    train = functools.partial(revgen.train, max_steps=UPDATES, enable_progress_bar=False)
    return {
        "read_images": lambda: revgen.read_images(size, cache=next(FRESH)),
        "ImageModel.for_images": lambda: revgen.ImageModel.for_images(x),
        f"train, {UPDATES} updates": lambda: train(x, previews=0),
        "model.save": lambda: model.save(next(FRESH)),
        "load": lambda: revgen.load(saved),
        "model.sample": lambda: model.sample(n),
        "model.reverse": lambda: model.reverse(v),
        "model.chain, called": lambda: model.chain()(v.unbind(1)),
        "model.states": lambda: model.states(n),
        "model.bits_per_dim": lambda: model.bits_per_dim(x),
        "model.calibrated": lambda: model.calibrated(x),
        "model.encode": lambda: model.encode(x),
        "model.decode": lambda: model.decode(z),
        "inpaint": lambda: revgen.inpaint(model, x, np.eye(*x.shape[2:], dtype=bool)),
        "upscale": lambda: revgen.upscale(model, x[..., ::4, ::4]),
        "vary": lambda: revgen.vary(model, x),
        "interpolate": lambda: revgen.interpolate(model, x[:2], n),
    }


def vectors(size: str) -> Calls:
    n, initial = POINTS[size], revgen.gaussian_mixture([0.3, 0.7], [-1, 2], [0.3, 0.5])
    systems = [revgen.LinearSystem.diffusion(eps) for eps in (0.2, 0.6)]
    bent = [revgen.NonlinearSystem(lambda x, u: x + x.tanh() / 2 + u, Laplace(0, 1))]
    paths, v = revgen.simulate(systems, initial, n), torch.rand(3, n, 1)
    x_next, few = paths.x[1], paths.x[1][: max(2, n // 1000)]
    learn = functools.partial(revgen.learn_reversal, max_steps=UPDATES, enable_progress_bar=False)
    exact, learned = revgen.exact_reversal(systems, initial), learn(systems, paths.x[0])
    step, system, standard = exact[0], systems[0], torch.distributions.Normal(0, 1)
    mean, cov = step.conditioner.moments(x_next)
    score = revgen.score_from_moments(system, mean, cov)
    affine, many = revgen.affine_model(system, x_next, mean, cov), systems * len(few)
    return {
        "simulate": lambda: revgen.simulate(systems, initial, n),
        "exact_reversal in closed form, called": lambda: revgen.exact_reversal(systems, initial)(v),
        "exact_reversal by quadrature, a tenth of the points": lambda: revgen.exact_reversal(
            bent, initial
        )[0](x_next[::10], v[0, ::10]),
        f"learn_reversal, {UPDATES} updates": lambda: learn(systems, paths.x[0]),
        "A learned chain, called": lambda: learned(v),
        "chain.encode": lambda: exact.encode(paths.x[0], paths.u),
        "step.log_prob": lambda: step.log_prob(x_next, paths.u[0]),
        "moment_matched, called": lambda: revgen.moment_matched(exact)(v),
        "Relabelled, called": lambda: revgen.Relabelled(step, Laplace(0, 1))(x_next, v[0]),
        "check_whiteness": lambda: revgen.check_whiteness(exact, paths),
        "The other four checks, at 2 and 100 points": lambda: (
            revgen.check_characteristic(step, step, few),
            revgen.check_density_ratio(step, step, few),
            revgen.check_one_curve(step, step, few),
            revgen.check_affine(step, few),
        ),
        "gaussian_reversal and compose, 4 and 200 steps": lambda: (
            revgen.gaussian_reversal(many, standard),
            revgen.compose(many),
        ),
        "affine_model and affine_noise": lambda: (
            revgen.affine_model(system, x_next, mean, cov),
            revgen.affine_noise(system, x_next, *affine),
        ),
        "score_from_moments and moments_from_score": lambda: (
            revgen.score_from_moments(system, mean, cov),
            revgen.moments_from_score(system, *score),
        ),
    }


def once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parts = {part.__name__: part for part in (commands, images, vectors)}
    os.environ["PYTHONPATH"] = str(Path(revgen.__file__).parents[1])
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    python("-c", "import revgen.cli.config, revgen.training.run, revgen.systems.paper_figures")
    print("| Seconds | Small | Large |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XDG_CACHE_HOME"] = str(Path(scratch, "cache"))
        for name in sys.argv[1:] or parts:
            with contextlib.redirect_stdout(io.StringIO()):
                small, large = parts[name]("small"), parts[name]("large")
                # A function's first call may import something, which a command must pay for.
                warmed = once if name == "commands" else functools.partial(seconds, repeats=1)
                rows = [(key, warmed(small[key]), once(large[key])) for key in small]
            for row in rows:
                print("| {} | {:.3g} | {:.3g} |".format(*row), flush=True)


if __name__ == "__main__":
    reuse_freed_memory()  # as the commands do
    main()
