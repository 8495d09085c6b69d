"""Scores of conditional tasks: inpainting, upscaling, and drawing from a paired input."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revgen.data import full_size
from revgen.data.image_set import Rows
from revgen.errors import RevgenError
from revgen.evaluation.display import visible, with_grey_holes
from revgen.images import masks
from revgen.images.conditions import as_mask, reduced
from revgen.images.model import ImageModel
from revgen.images.space import typed

DRAWS = 8
INTERVAL_DRAWS = 19
"""The range of this many draws contains a further draw with a probability of 90%."""
SHOWN = 8


@dataclasses.dataclass
class Task:
    """The conditions that a model is given for each image. By default there are none.

    Attributes:
        mask: "centre", for a hole of half the height and width; "strokes"; or a mask's file.
        factor: For upscaling, the factor by which the image is first reduced.
        seed: The seed of the random strokes.
    """

    model: ImageModel
    label: str | None = None
    mask: str | None = None
    factor: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.mask not in (None, "strokes") and not self._hole.any():
            raise RevgenError(f"The mask {self.mask} has no white pixels, so there is no hole.")

    @property
    def name(self) -> str | None:
        """The task in words, or None if sampling has no condition but a class."""
        if self.mask is not None or self.factor is not None:
            return f"enlarging {self.factor} times" if self.factor else "inpainting"
        return None if self.model.given_space is None else "drawing from inputs"

    def conditions(self, rows: Rows) -> dict[str, Any]:
        """The conditions of these images, as keyword arguments for the model's methods."""
        found = {"label": self.label, "given": rows.inputs()}
        if self.factor is not None:
            small = reduced(torch.tensor(rows[:]), self.factor, self.model.values)
            return found | {"small": small}
        if self.mask == "strokes":
            generator = torch.Generator().manual_seed((self.seed + int(rows.digests[0])) % 2**64)
            holes = masks.strokes(
                len(rows), rows.shape[2:], {"generator": generator, "device": "cpu"}
            )
            return found | {"known": rows[:], "mask": holes}
        return found | ({"known": rows[:], "mask": self._hole} if self.mask else {})

    def draws(self, batches: Iterable[Rows], options: dict[str, Any]) -> Iterator[Tensor]:
        """Yield one conditional sample for each image of these batches."""
        first = 0
        for rows in batches:
            yield self.model.sample(len(rows), first=first, **options, **self.conditions(rows))
            first += len(rows)

    def score(self, rows: Rows, options: dict[str, Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Return the `task` of `scores.json`, and columns to show: input, 3 draws, mean, truth."""
        model, values, conditions = self.model, self.model.values, self.conditions(rows)
        truth = rows[:]
        unknown = np.broadcast_to(np.asarray(conditions.get("mask", True)), truth.shape)

        def draws(count: int, **changes: Any) -> Iterator[np.ndarray]:
            for first in range(0, count * len(rows), len(rows)):
                yield model.sample(
                    len(rows), first=first, **options | changes, **conditions
                ).numpy()

        def psnr(images: Any) -> float:
            """The peak is the range from black to white, or four standard deviations."""
            error = (values.rescaled(images) - values.rescaled(truth))[unknown]
            return 10 * math.log10(4 / max(np.square(error).mean(), 1e-30))

        some = list(draws(DRAWS))
        mean = np.mean(some, 0, np.float64)
        scores: dict[str, Any] = {"name": self.name, "images": len(rows), "draws": DRAWS}
        scores |= {"psnr_of_one": psnr(some[0]), "psnr_of_mean": psnr(mean)}
        exact = draws(INTERVAL_DRAWS, exact=True, guidance=None, temperature=None, class_guidance=0)
        scores["coverage"] = float(coverage(exact, truth)[unknown].mean())
        images = *some[:3], typed(torch.from_numpy(mean), values).numpy(), truth
        shown = [self._input(conditions)[:SHOWN], *(visible(x[:SHOWN], values) for x in images)]
        return scores, shown

    def _input(self, conditions: dict[str, Any]) -> np.ndarray:
        model = self.model
        if self.factor is not None:
            large = masks.enlarged(conditions["small"], self.factor, model.shape[1:])
            return visible(large, model.values)
        if self.mask is not None:
            return visible(
                with_grey_holes(conditions["known"], conditions["mask"], model.values), model.values
            )
        return visible(conditions["given"], (model.given_space or model.space).values)

    @functools.cached_property
    def _hole(self) -> Tensor:
        size = self.model.shape[1:]
        return as_mask(
            masks.centre(size)
            if self.mask == "centre"
            else next(full_size.each_mask(str(self.mask))),
            size,
        )


def coverage(draws: Iterable[np.ndarray], truth: np.ndarray) -> np.ndarray:
    """Whether each true value lies between the least and the greatest draw.

    Integer values often tie, so the result is the probability of that if ties are broken at random.
    """
    below, above, count = np.zeros(truth.shape, int), np.zeros(truth.shape, int), 0
    for drawn in draws:
        below, above, count = below + (drawn < truth), above + (drawn > truth), count + 1
    return 1 - ((below == 0) * 1 + (above == 0)) / (count - below - above + 1)
