"""How near samples are to held-out images, in a network's features. torch-fidelity computes it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch_fidelity import metric_fid, metric_kid, metric_prc

from revgen.evaluation.features import Network
from revgen.evaluation.subsets import progress
from revgen.values import Values

KID_SUBSETS, KID_SUBSET_SIZE = 10, 1000
ROWS = 64
"""Distances are held for this many images at a time."""

Source = tuple[Iterator[Tensor], int]
"""Batches of images, and how many images they hold."""


def measure(
    network: Network, values: Values, samples: Source, real: Source, reference: Source
) -> dict[str, Any]:
    """The `quality` of `scores.json`: samples against the reference, and real images against it.

    The second is the floor: what a perfect model would score with as many images.
    """
    sources = {"Samples": samples, "Real images": real, "Reference": reference}
    drawn, floor, target = (
        network.features(progress(batches, n, title), n, values)
        for title, (batches, n) in sources.items()
    )
    return {
        "network": network.name,
        "side": network.side,
        "samples": len(drawn),
        "reference": len(target),
        "model": compare(drawn, target, network.gives_fid),
        "floor": compare(floor, target, network.gives_fid),
    }


def frechet(drawn: Tensor, target: Tensor) -> float:
    """The Frechet distance between two sets of features (N, D)."""
    moments = (metric_fid.fid_features_to_statistics(x.double()) for x in (drawn, target))
    return metric_fid.fid_statistics_to_metric(*moments, verbose=False)[metric_fid.KEY_METRIC_FID]


def compare(drawn: Tensor, target: Tensor, gives_fid: bool = False) -> dict[str, float]:
    """The Frechet distance, KID, precision and recall of two sets of features (N, D)."""
    size = min(KID_SUBSET_SIZE, len(drawn), len(target))
    kernel = metric_kid.kid_features_to_metric(
        drawn.double(),
        target.double(),
        kid_subsets=KID_SUBSETS,
        kid_subset_size=size,
        verbose=False,
    )
    cover = metric_prc.prc_features_to_metric(
        drawn, target, prc_batch_size=ROWS, save_cpu_ram=True, verbose=False
    )
    return {
        "fid" if gives_fid else "frechet": frechet(drawn, target),
        "kid": kernel[metric_kid.KEY_METRIC_KID_MEAN],
        "precision": cover[metric_prc.KEY_METRIC_PRECISION],
        "recall": cover[metric_prc.KEY_METRIC_RECALL],
    }
