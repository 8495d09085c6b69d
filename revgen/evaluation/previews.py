"""The preview picture of a training run: samples, beside their classes or inputs."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image

from revgen.data.image_set import Rows
from revgen.data.prepared import evenly_spaced
from revgen.evaluation.display import (
    beside,
    grid,
    grid_capacity,
    named,
    stacked,
    visible,
    with_grey_holes,
)
from revgen.images.conditions import reduced
from revgen.images.masks import centre, enlarged
from revgen.images.model import ImageModel

PREVIEW_PIXELS = 2**17
MOST_CLASSES = 10


def preview(model: ImageModel, examples: Rows) -> Image.Image:
    """Draw a grid of samples with a fixed seed. Only a model of pairs uses the real `examples`.

    A model of pairs has a row for each input: the input, some draws, and the target. A model with
    classes has a row for each class. A model that was trained with `repair` has extra rows, in
    which it inpaints and upscales its own samples.
    """
    side = max(2, math.isqrt(PREVIEW_PIXELS // math.prod(model.shape[1:])))
    side = min(side, max(1, math.isqrt(grid_capacity(model.shape))))
    columns = side if model.values.alpha or model.shape[0] in (1, 3) else max(1, side // 3)
    some = examples.where(evenly_spaced(len(examples), side))
    if some.given is not None and model.given_space is not None:
        given = some.given[:]
        draws = model.sample(len(some) * max(1, columns - 2), given=given)
        shown = [visible(x, model.values) for x in (*draws.split(len(some)), some[:])]
        return beside(visible(given, model.given_space.values), *shown)
    if model.classes:
        rows = MOST_CLASSES if side == 8 else side
        names = [model.classes[i] for i in evenly_spaced(len(model.classes), rows)]
        labels = [name for name in names for _ in range(columns)]
        drawn = model.sample(len(labels), label=labels)
        sheets = [named(grid(drawn, columns, model.values), names)]
    else:
        sheets = [grid(drawn := model.sample(side * columns), columns, model.values)]
    if model.repair and model.space.autoencoder is None and columns > 1:
        images = torch.from_numpy(drawn.numpy()[evenly_spaced(len(drawn), columns // 2)])
        sheets.append(_repairs(model, images))
    return stacked(sheets)


def _repairs(model: ImageModel, images: torch.Tensor) -> Image.Image:
    hole, small = centre(model.shape[1:]), reduced(images, 4, model.values)
    pairs: list[Any] = [
        (
            with_grey_holes(images, hole, model.values),
            model.sample(len(images), known=images, mask=hole),
        ),
        (enlarged(small, 4, model.shape[1:]), model.sample(len(images), small=small)),
    ]
    cells = np.concatenate([np.stack(pair, 1) for pair in pairs]).reshape(-1, *model.shape)
    return grid(cells, 2 * len(images), model.values)
