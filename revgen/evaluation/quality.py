"""Distances between samples and real images in feature space. torch-fidelity computes them.

It takes two seconds to import, so each function imports it when it is called.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from revgen.evaluation.features import FeatureNetwork
from revgen.evaluation.subsets import progress
from revgen.values import Values

KID_SUBSETS, KID_SUBSET_SIZE = 10, 1000
DISTANCE_ROWS = 64
"""Precision and recall hold the pairwise distances of this many images at a time."""

CountedBatches = tuple[Iterator[Tensor], int]
"""Batches of images, and how many images they hold in all."""


class Statistics(NamedTuple):
    """The mean (D,) and the covariance (D, D) of features, in float64 on the CPU."""

    mean: Tensor
    covariance: Tensor


def score(
    network: FeatureNetwork,
    values: Values,
    samples: CountedBatches,
    real: CountedBatches,
    reference: CountedBatches,
) -> dict[str, Any]:
    """Compare the samples with the reference. This is `quality` in `scores.json`.

    `real` images are compared with the reference too. Their scores are the floor: what a perfect
    model would score with as many samples.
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
    both = (Statistics(x.mean(0), x.T.cov()) for x in (drawn.double(), target.double()))
    return frechet_of_statistics(*both)


def frechet_of_statistics(drawn: Statistics, target: Statistics) -> float:
    """The Frechet distance between the Gaussians with these statistics."""
    from torch_fidelity import metric_fid

    both = ({"mu": x.mean.numpy(), "sigma": x.covariance.numpy()} for x in (drawn, target))
    return metric_fid.fid_statistics_to_metric(*both, verbose=False)[metric_fid.KEY_METRIC_FID]


def inception_score(logits: Tensor) -> tuple[float, float]:
    """The mean and the standard deviation of exp(KL(p(y|x) || p(y))) over 10 random splits."""
    from torch_fidelity import metric_isc

    found = metric_isc.isc_features_to_metric(logits)
    return found[metric_isc.KEY_METRIC_ISC_MEAN], found[metric_isc.KEY_METRIC_ISC_STD]


def compare(drawn: Tensor, target: Tensor, gives_fid: bool = False) -> dict[str, float]:
    """The Frechet distance, KID, precision and recall of two sets of features (N, D)."""
    from torch_fidelity import metric_kid, metric_prc

    size = min(KID_SUBSET_SIZE, len(drawn), len(target))
    kernel = metric_kid.kid_features_to_metric(
        drawn.double(),
        target.double(),
        kid_subsets=KID_SUBSETS,
        kid_subset_size=size,
        verbose=False,
    )
    cover = metric_prc.prc_features_to_metric(
        drawn, target, prc_batch_size=DISTANCE_ROWS, save_cpu_ram=True, verbose=False
    )
    return {
        "fid" if gives_fid else "frechet": frechet(drawn, target),
        "kid": kernel[metric_kid.KEY_METRIC_KID_MEAN],
        "precision": cover[metric_prc.KEY_METRIC_PRECISION],
        "recall": cover[metric_prc.KEY_METRIC_RECALL],
    }
