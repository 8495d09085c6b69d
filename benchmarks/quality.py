"""Frechet distances of samples to Fashion-MNIST's test set, in two unrelated feature networks.

    python -m benchmarks.quality RUN [OTHER.npy ...] [--root FOLDER] [--steps 2 4 16]

Each argument is a revgen model, or another generator's samples as uint8 (N, 1, 28, 28). The
networks are a small clothes classifier, trained here from a fixed seed, and ImageNet's ResNet-18
at 64 pixels. Neither gives FID.
"""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import revgen

SAMPLES = 3000
Features = Callable[[Tensor], Tensor]


def clothes_features(images: Tensor, labels: Tensor) -> Features:
    """The last hidden layer of a classifier after one epoch."""
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for batch in torch.randperm(len(images)).split(64):
        optimizer.zero_grad()
        F.cross_entropy(network(images[batch] / 255), labels[batch]).backward()
        optimizer.step()
    return network[:-1]


def resnet_features() -> Features:
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return lambda x: network((F.interpolate(x, size=64, mode="bilinear") - mean) / std)


@torch.no_grad()
def moments(features: Features, images: Tensor) -> tuple[Tensor, Tensor]:
    rows = torch.cat([features(batch / 255) for batch in images.split(100)]).double()
    return rows.mean(0), rows.T.cov()


def frechet(mean_a: Tensor, cov_a: Tensor, mean_b: Tensor, cov_b: Tensor) -> float:
    cross = torch.linalg.eigvals(cov_a @ cov_b).sqrt().real.sum()
    return float((mean_a - mean_b).square().sum() + cov_a.trace() + cov_b.trace() - 2 * cross)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument(
        "--root", type=Path, default="/usr/share/datasets/fashion-mnist", help="the four .gz files"
    )
    parser.add_argument("--steps", nargs="+", type=int, default=[4])
    parser.add_argument("--guidance", nargs="+", type=float, default=[None])
    options = parser.parse_args()

    data = revgen.ImageDataModule("fashion_mnist", root=options.root).images
    train, test = torch.tensor(data.train[:]), torch.tensor(data.val[:])
    labels = gzip.decompress((options.root / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    networks = [clothes_features(train, torch.tensor(list(labels))), resnet_features()]
    references = [moments(features, test) for features in networks]

    def report(name: str, images: Tensor) -> None:
        pairs = zip(networks, references, strict=True)
        scores = [frechet(*moments(f, images[:SAMPLES]), *reference) for f, reference in pairs]
        print(f"{name:<60}{scores[0]:>10.2f}{scores[1]:>10.1f}", flush=True)

    print(f"{f'{SAMPLES} images of':<60}{'clothes':>10}{'ResNet':>10}")
    report("the training set", train)
    for source in options.sources:
        if source.suffix == ".npy":
            report(source.name, torch.from_numpy(np.load(source)))
            continue
        for steps in options.steps:
            for guidance in options.guidance:
                images = revgen.load(source).sample(SAMPLES, steps=steps, guidance=guidance)
                report(f"{source.name}, steps {steps}, guidance {guidance or 'default'}", images)


if __name__ == "__main__":
    main()
