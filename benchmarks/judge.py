"""Scores of samples against training images, computed by the code of `revgen evaluate`."""

import functools
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import Family
from revgen.core.devices import choose_device, reuse_freed_memory
from revgen.data.image_set import ImageSet
from revgen.data.prepared import evenly_spaced
from revgen.evaluation import features, memorisation, quality
from revgen.evaluation.display import grid
from revgen.images.model import BATCH_PIXELS

NETWORKS = {"resnet18": 64, "dinov2": 56}
"""Each feature network, and the least side at which it sees the images."""
PATCH = 14
REFERENCE = 10_000
"""The most training images that samples are compared with."""
PILOT = 400
"""Samples for each trial of a rival's options."""
SEARCHED = 256
"""Samples that are checked for being copies."""


class Judge:
    """Scores `samples` images at a time. The reference features are cached in `folder`."""

    def __init__(self, images: ImageSet, samples: int, folder: Path) -> None:
        reuse_freed_memory()  # The commands do this, so every contender gets it.
        self.images, self.device = images, choose_device()
        self.shape, self.n = images.train.shape[1:], min(samples, len(images.val))
        sides = {"resnet18": self.shape[1], "dinov2": PATCH * math.ceil(self.shape[1] / PATCH)}
        self.networks = {
            name: features.from_hub(name, max(least, sides[name]), self.device)
            for name, least in NETWORKS.items()
        }
        if not (path := folder / "features.pt").exists():
            parts = {"reference": (images.train, REFERENCE), "floor": (images.val, self.n)}
            chosen = {key: rows[evenly_spaced(len(rows), n)] for key, (rows, n) in parts.items()}
            torch.save({key: self._features(torch.tensor(x)) for key, x in chosen.items()}, path)
        self.real = torch.load(path, weights_only=True)

    def tune(self, family: Family, passes: int) -> dict[str, Any]:
        """Choose one option after another, for the lowest product of the two distances."""

        @functools.cache
        def trial(**options: Any) -> float:
            found = self._features(self._draw(family, PILOT, passes, options, seed=1))
            return math.prod(
                quality.frechet(x, self.real["reference"][k]) for k, x in found.items()
            )

        best = {key: candidates[0] for key, candidates in family.options.items()}
        for key, candidates in family.options.items():
            if len(candidates) > 1:
                best = min((best | {key: value} for value in candidates), key=lambda o: trial(**o))
        return best

    def score(self, family: Family, passes: int, options: dict[str, Any], png: Path) -> dict:
        """Time and score one way of sampling, and save a grid of its first images."""
        size = min(self.n, self._batch_size(family))
        for _ in range(2 if self.device.type == "cuda" else 1):  # A GPU records at the second.
            self._draw(family, size, passes, options)
        count = math.ceil(self.n / size) * size  # A batch of another size would not be replayed.
        start = time.perf_counter()
        samples = self._draw(family, count, passes, options)[: self.n]
        rate = count / (time.perf_counter() - start)
        grid(samples[:64]).save(png)
        _, ratios = memorisation.neighbours(
            samples[:SEARCHED].numpy(),
            self.images.train,
            lambda x: torch.as_tensor(x).to(self.device) / 255,
        )
        row = {"name": family.name, "passes": passes, "options": options, "rate": rate}
        copies = float((ratios < memorisation.COPY).mean())
        return row | {"copies": copies} | self._compare(self._features(samples))

    def floor(self) -> dict[str, Any]:
        """The scores of held-out images, which a perfect model would equal."""
        return {"name": "held-out images"} | self._compare(self.real["floor"])

    def _compare(self, found: dict[str, Tensor]) -> dict[str, Any]:
        return {key: quality.compare(x, self.real["reference"][key]) for key, x in found.items()}

    def _draw(
        self, family: Family, n: int, passes: int, options: dict[str, Any], seed: int = 0
    ) -> Tensor:
        torch.manual_seed(seed)
        size = self._batch_size(family)
        counts = (min(size, n - done) for done in range(0, n, size))
        return torch.cat([family.sample(count, passes, **options) for count in counts])

    def _batch_size(self, family: Family) -> int:
        pixels = family.cpu_pixels if self.device.type == "cpu" else BATCH_PIXELS["cuda"]
        return max(1, pixels // math.prod(self.shape[1:]))

    def _features(self, images: Tensor) -> dict[str, Tensor]:
        return {name: net.features([images], len(images)) for name, net in self.networks.items()}
