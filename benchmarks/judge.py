"""Scores of samples against held-out images, by the code of `revgen evaluate`."""

import functools
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.contenders import Family
from revgen.core.devices import choose_device, reuse_freed_memory
from revgen.data.image_set import ImageSet
from revgen.evaluation import features, memorisation, quality
from revgen.evaluation.display import grid
from revgen.images.model import BATCH_PIXELS

NETWORKS = {"resnet18": 64, "dinov2": 56}
"""Each feature network, and the least side at which it sees the images."""
PATCH = 14
PILOT = 400
"""Samples for each trial of an option. Trials are scored against training images."""
SEARCHED = 256
"""Samples whose nearest training image is found."""


class Judge:
    """Holds features of held-out images and of two sets of training images, kept in `folder`."""

    def __init__(self, images: ImageSet, samples: int, folder: Path) -> None:
        reuse_freed_memory()  # So that every contender has it.
        self.images, self.device = images, choose_device()
        self.shape = images.train.shape[1:]
        self.n = min(samples, len(images.val), len(images.train) // 2)
        sides = {"resnet18": self.shape[1], "dinov2": PATCH * math.ceil(self.shape[1] / PATCH)}
        self.networks = {
            name: features.from_hub(name, max(least, sides[name]), self.device)
            for name, least in NETWORKS.items()
        }
        order = np.random.default_rng(0).permutation
        train, val = order(len(images.train)), order(len(images.val))
        rows = {"train": train[-self.n :], "floor": train[: self.n], "val": val[: self.n]}
        self.rows = {part: np.sort(chosen) for part, chosen in rows.items()}
        if not (path := folder / "features.pt").exists():
            torch.save({part: self._features(self._images(part)) for part in rows}, path)
        self.real = torch.load(path, weights_only=True)

    def best_of(self, family: Family, passes: int, path: Path) -> dict[str, Any]:
        """Tune one option after another, then score the best setting and save a grid of it."""
        target = self.real["train"]["resnet18"]

        @functools.cache
        def trial(**options: Any) -> float:
            drawn = self._features(self._draw(family, PILOT, passes, options), ["resnet18"])
            return quality.compare(drawn["resnet18"], target)["frechet"]

        best = {key: candidates[0] for key, candidates in family.options.items()}
        for key, candidates in family.options.items():
            if len(candidates) > 1:
                best = min((best | {key: value} for value in candidates), key=lambda o: trial(**o))
        self._draw(family, self._batch_size(family), passes, best)  # A GPU must record first.
        start = time.perf_counter()
        samples = self._draw(family, self.n, passes, best)
        rate = self.n / (time.perf_counter() - start)
        grid(samples[:64]).save(path.with_suffix(".png"))
        row = {"name": family.name, "passes": passes, "options": best, "rate": rate}
        return row | self._score(samples, self._features(samples), copies=True)

    def floor(self) -> dict[str, Any]:
        """The scores of training images, which are those of a perfect model."""
        samples = self._images("floor")
        return {"name": "training images"} | self._score(samples, self.real["floor"], copies=False)

    def _score(self, samples: Tensor, found: dict[str, Tensor], copies: bool) -> dict[str, Any]:
        held_out, known, real = self.real["val"], self.real["train"], self._images("train")
        scores: dict[str, Any] = {key: quality.compare(found[key], held_out[key]) for key in found}
        for key in found:
            scores[key]["to_training"] = quality.compare(found[key], known[key])["frechet"]
        means = [images.double().mean((0, 2, 3)) for images in (samples, real)]
        scores["mean_gap"] = float((means[0] - means[1]).abs().max())
        if copies:
            search = samples[:SEARCHED].numpy(), self.images.train
            _, ratios = memorisation.neighbours(
                *search, lambda x: torch.as_tensor(x).to(self.device) / 255
            )
            scores["copies"] = float((ratios < memorisation.COPY).mean())
        if copies and self.images.classes:
            # A sample takes the class of the training image whose features are nearest.
            labels = torch.tensor(self.images.train.labels[self.rows["train"]])
            guessed = labels[torch.cdist(found["dinov2"], known["dinov2"]).argmin(1)]
            counts = [(x + 1).bincount(minlength=int(labels.max()) + 2) for x in (guessed, labels)]
            scores["class_gap"] = float((counts[0] - counts[1]).abs().sum() / (2 * self.n))
        return scores

    def _draw(self, family: Family, n: int, passes: int, options: dict[str, Any]) -> Tensor:
        torch.manual_seed(0)
        size = self._batch_size(family)
        counts = (min(size, n - done) for done in range(0, n, size))
        return torch.cat([family.sample(count, passes, **options) for count in counts])

    def _batch_size(self, family: Family) -> int:
        pixels = family.cpu_pixels if self.device.type == "cpu" else BATCH_PIXELS["cuda"]
        return max(1, pixels // math.prod(self.shape[1:]))

    def _features(self, images: Tensor, names: Any = NETWORKS) -> dict[str, Tensor]:
        return {name: self.networks[name].features([images], len(images)) for name in names}

    def _images(self, part: str) -> Tensor:
        split = self.images.val if part == "val" else self.images.train
        return torch.tensor(split[self.rows[part]])
