"""Scores of samples against held-out images, by the code of `revgen evaluate`."""

import functools
import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.contenders import Family
from revgen.core.devices import choose_device
from revgen.data.images import ImageSet
from revgen.evaluation import features, memorisation, quality
from revgen.evaluation.pictures import grid
from revgen.learned.model import BATCH_PIXELS

NETWORKS = {"resnet18": 64, "dinov2": 56}
"""Each feature network, and the least side at which it sees the images."""
PATCH = 14
PILOT = 400
"""Samples for each trial of an option. Trials are scored against training images."""
SEARCHED = 256
"""Samples whose nearest training image is found."""


class Judge:
    """Holds the real images' features, which it keeps in `folder`."""

    def __init__(self, images: ImageSet, samples: int, folder: Path) -> None:
        self.images, self.folder, self.device = images, folder, choose_device()
        self.shape = images.train.shape[1:]
        self.batch_size = max(1, BATCH_PIXELS[self.device.type] // math.prod(self.shape[1:]))
        self.n = min(samples, len(images.val), len(images.train))
        sides = {"resnet18": self.shape[1], "dinov2": PATCH * math.ceil(self.shape[1] / PATCH)}
        self.networks = {
            name: features.from_hub(name, max(least, sides[name]), self.device)
            for name, least in NETWORKS.items()
        }
        (folder / "scores").mkdir(exist_ok=True)

    def best_of(self, family: Family, passes: int, path: Path) -> dict[str, Any]:
        """Tune one option after another, then score the best setting and save a grid of it."""
        target = self._real("train")[1]["resnet18"]

        @functools.cache
        def trial(**options: Any) -> float:
            drawn = self._features(self._draw(family, PILOT, passes, options), ["resnet18"])
            return quality.compare(drawn["resnet18"], target)["frechet"]

        best = {key: candidates[0] for key, candidates in family.options.items()}
        for key, candidates in family.options.items():
            if len(candidates) > 1:
                best = min((best | {key: value} for value in candidates), key=lambda o: trial(**o))
        self._draw(family, self.batch_size, passes, best)  # A GPU compiles and records first.
        start = time.perf_counter()
        samples = self._draw(family, self.n, passes, best)
        rate = self.n / (time.perf_counter() - start)
        grid(samples[:64]).save(path.with_suffix(".png"))
        row = {"name": family.name, "passes": passes, "options": best, "rate": rate}
        return row | self._score(samples, self._features(samples), copies=True)

    def floor(self) -> dict[str, Any]:
        """The scores of training images, which are those of a perfect model."""
        if not (path := self.folder / "floor.json").exists():
            path.write_text(json.dumps(self._score(*self._real("train"), copies=False)))
        return {"name": "training images"} | json.loads(path.read_text())

    def _score(self, samples: Tensor, found: dict[str, Tensor], copies: bool) -> dict[str, Any]:
        held_out, (real, known) = self._real("val")[1], self._real("train")
        scores: dict[str, Any] = {key: quality.compare(found[key], held_out[key]) for key in found}
        means = [images.double().mean((0, 2, 3)) for images in (samples, real)]
        scores["mean_gap"] = float((means[0] - means[1]).abs().max())
        if copies:
            ratios = memorisation.neighbours(samples[:SEARCHED], self.images.train, self.device)
            scores["copies"] = float((ratios.ratios < memorisation.COPY).float().mean())
        if copies and self.images.classes:
            # A sample takes the class of the training image whose features are nearest.
            labels = torch.tensor(self.images.train_labels[self._rows("train")])
            guessed = labels[torch.cdist(found["dinov2"], known["dinov2"]).argmin(1)]
            counts = [(x + 1).bincount(minlength=int(labels.max()) + 2) for x in (guessed, labels)]
            scores["class_gap"] = float((counts[0] - counts[1]).abs().sum() / (2 * self.n))
        return scores

    def _draw(self, family: Family, n: int, passes: int, options: dict[str, Any]) -> Tensor:
        torch.manual_seed(0)
        counts = (min(self.batch_size, n - done) for done in range(0, n, self.batch_size))
        return torch.cat([family.sample(count, passes, **options) for count in counts])

    def _features(self, images: Tensor, names: Any = NETWORKS) -> dict[str, Tensor]:
        return {name: self.networks[name].features([images], len(images)) for name in names}

    def _rows(self, split: str) -> np.ndarray:
        count = len(getattr(self.images, split))
        return np.sort(np.random.default_rng(0).choice(count, self.n, replace=False))

    def _real(self, split: str) -> tuple[Tensor, dict[str, Tensor]]:
        images = torch.tensor(getattr(self.images, split)[self._rows(split)])
        if not (path := self.folder / f"{split} features.pt").exists():
            torch.save(self._features(images), path)
        return images, torch.load(path, weights_only=True)
