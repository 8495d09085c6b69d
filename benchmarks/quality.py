"""The quality of trained models: Frechet distances of their samples to training images.

    python -m benchmarks.quality DATA MODEL [MODEL ...] [--guidance 1 1.5]

DATA is a folder, a .npy file or a named set. Only a model's default guidance is scored unless
others are named. The first row is that of held-out images, which a perfect model would equal.
"""

import argparse
import time

import torch
from torch import Tensor

import revgen
from benchmarks.judge import NETWORKS
from revgen.core.devices import choose_device, reuse_freed_memory
from revgen.data.prepared import evenly_spaced
from revgen.evaluation import features, quality

SAMPLES, REFERENCE = 2000, 10_000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--root", help="a copy on disk of the named set")
    parser.add_argument("--guidance", nargs="+", type=float, default=[None])
    options = parser.parse_args()
    images = revgen.ImageDataModule(options.data, root=options.root).images
    networks = [features.from_hub(name, side, choose_device()) for name, side in NETWORKS.items()]
    known = torch.tensor(images.train[evenly_spaced(len(images.train), REFERENCE)])
    targets = [network.features([known], len(known)) for network in networks]

    def row(name: str, samples: Tensor, rate: str = "") -> None:
        found = [network.features([samples], len(samples)) for network in networks]
        scores = list(map(quality.compare, found, targets))
        cells = [f"{score['frechet']:.1f}" for score in scores]
        cells += [f"{score['recall']:.2f}" for score in scores]
        print(f"| {name} | {' | '.join(cells)} | {rate} |", flush=True)

    print(
        "| Images | ResNet-18 | DINOv2 | Recall, ResNet-18 | Recall, DINOv2 | Images a second |\n"
        + "|---" * 6
        + "|"
    )
    row("Held out", torch.tensor(images.val[evenly_spaced(len(images.val), SAMPLES)]))
    for folder in options.models:
        model = revgen.load(folder)
        for guidance in options.guidance:
            model.sample(2 * model.batch_size, guidance=guidance)  # A GPU must record first.
            start = time.perf_counter()
            samples = model.sample(SAMPLES, guidance=guidance)
            name = folder if guidance is None else f"{folder}, guidance {guidance:g}"
            row(name, samples, f"{SAMPLES / (time.perf_counter() - start):.0f}")


if __name__ == "__main__":
    reuse_freed_memory()  # as the commands do
    main()
