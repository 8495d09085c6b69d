"""The likelihood and the calibration of a model, from one pass over images it has not seen."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from revgen.evaluation import per_image
from revgen.evaluation.calibration import Calibration, block_names
from revgen.evaluation.dependence import Dependence
from revgen.images.batches import check_finite
from revgen.images.model import ImageModel
from revgen.networks import haar

KOLMOGOROV_LIMIT, SCALE_LIMIT, STATE_LIMIT = 0.02, 0.06, 0.04
"""A reasonably trained model stays within these. Each is widened by the sampling error."""
FALSE_ALARM = 1e-4
"""The probability that sampling error alone exceeds what is allowed for it."""


@torch.inference_mode()
def score(
    model: ImageModel, batches: Iterable[tuple[Any, dict[str, Any]]], steps: int, seed: int
) -> tuple[dict[str, Any], np.ndarray]:
    """Score batches, each of which is a pair of images and their conditions.

    Returns:
        The `blocks`, `bits_per_dim` and `calibration` of `scores.json`, and the
        `per_image.COLUMNS` of each image.
    """
    calibration, dependence, n = Calibration(), Dependence(), 0
    shares, squares, each = torch.zeros(steps + 2, dtype=torch.float64), 0.0, []
    for images, conditions in batches:
        trace = model.trace(images, steps=steps, seed=seed, first=n, **conditions)
        bits = trace.bits.cpu().double()
        check_finite(bits.isfinite().all())
        calibration.add(trace)
        dependence.add(trace)
        each += per_image.score(trace).tolist()
        shares += bits.sum(0)
        squares += float(bits.sum(1).square().sum())
        n += len(images)

    bound = float(shares.sum()) / n
    error = math.sqrt(max(0, squares / n - bound**2) / (n - 1)) if n > 1 else None
    # The Dvoretzky-Kiefer-Wolfowitz inequality, since a correct model's v are independent.
    entries, spread = calibration.counts[0].sum(1), math.log(2 / FALSE_ALARM) / 2
    chance, chance_by_scale = math.sqrt(spread / int(entries.sum())), (spread / entries).sqrt()
    sides, sizes = dependence.within_groups().T.tolist()
    return {
        "blocks": block_names(steps + 2),
        "bits_per_dim": {
            "images": n,
            "bound": bound,
            "standard_error": error,
            "by_block": (shares / n).tolist(),
        },
        "calibration": {
            "images": n,
            "kolmogorov": calibration.kolmogorov().tolist(),
            "kolmogorov_limit": KOLMOGOROV_LIMIT + chance,
            "scales": [f"{height}x{width}" for height, width in haar.sizes(*model.spec.shape[1:])],
            "kolmogorov_by_scale": calibration.kolmogorov_by_scale().tolist(),
            "limit_by_scale": (SCALE_LIMIT + chance_by_scale).tolist(),
            "histogram": calibration.histogram().tolist(),
            "dependence_on_state": dependence.on_state().tolist(),
            "dependence_limit": STATE_LIMIT + 2 * chance,
            "dependence_within_groups": {"side": sides, "size": sizes},
        },
    }, np.array(each)
