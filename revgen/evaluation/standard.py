"""The protocol of papers: FID, Inception score and FD-DINOv2 of 50,000 samples.

Both distances compare the samples with the whole training set. Only the mean and the covariance of
each network's features are kept, and those of the training set are cached.
"""

import contextlib
import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from revgen.data.image_set import Rows
from revgen.errors import RevgenError
from revgen.evaluation import features, quality
from revgen.evaluation.features import FeatureNetwork
from revgen.evaluation.quality import Statistics
from revgen.evaluation.subsets import chosen, progress
from revgen.storage import files
from revgen.storage.hub import UnavailableError
from revgen.storage.output import PathLike, cache_folder, locked, write_whole

SAMPLES = 50_000
PUBLISHED_NAMES = {
    "frechet_inception": "fid",
    "exp_kl": "inception_score",
    "exp_kl_std": "inception_score_std",
    "frechet_dinov2_large": "fd_dinov2",
}
"""These scores are biased by the number of samples, so they get their names only at SAMPLES."""
RECIPE = 1
"""Part of the cache's key. Raise it with any change to how features are computed."""
BATCH_SIZE = 256

log = logging.getLogger(__name__)


def load_networks(
    inception: str, device: torch.device
) -> tuple[dict[str, FeatureNetwork], dict[str, str]]:
    """Return the networks that can be loaded, and for each of the others the reason why not."""
    networks, left_out = {}, {}
    for key, source in ("inception", inception), ("dinov2_large", "dinov2_large"):
        try:
            networks[key] = features.load(source, (3, 1, 1), device)
        except UnavailableError as error:
            left_out[key] = str(error)
    if not networks:
        raise RevgenError(" ".join(left_out.values()))
    for key, cause in left_out.items():
        log.warning(f"The scores of {key} will be left out: {cause}")
    return networks, left_out


def score(
    networks: dict[str, FeatureNetwork],
    samples: Iterable[Tensor],
    n: int,
    reference: Rows,
    cache: PathLike | None = None,
) -> dict[str, Any]:
    """Score n samples, in batches of uint8 (N, C, H, W). This is `standard` in `scores.json`."""
    folder, data = cache_folder(cache) / "statistics", _sha256(reference)
    targets = {key: _cached_statistics(x, reference, data, folder) for key, x in networks.items()}
    sums, logits = {key: FeatureSums() for key in networks}, []
    for batch in progress(samples, n, "Samples"):
        for key, network in networks.items():
            sums[key].add(found := network.features([batch], len(batch)))
            if network.classifier is not None:
                logits.append(found @ network.classifier.T)  # The original leaves out the bias.
    scores = {
        f"frechet_{key}": quality.frechet_of_statistics(sums[key].statistics(), targets[key])
        for key in networks
    }
    if logits:
        scores["exp_kl"], scores["exp_kl_std"] = quality.inception_score(torch.cat(logits))
    names = PUBLISHED_NAMES if n == SAMPLES else {}
    return {
        "samples": n,
        "reference": len(reference),
        "shape": list(reference.shape[1:]),
        "networks": {network.name: network.sha256 for network in networks.values()},
        "scores": {names.get(key, key): scores[key] for key in PUBLISHED_NAMES if key in scores},
    }


class FeatureSums:
    """Running sums in float64, from which the features' mean and covariance follow."""

    def __init__(self) -> None:
        self.count = 0
        self.first = self.second = torch.zeros((), dtype=torch.float64, device="cpu")

    def add(self, batch: Tensor) -> None:
        """Add the features (N, D) of a batch."""
        x = batch.double()
        self.count, self.first = self.count + len(x), self.first + x.sum(0)
        self.second = torch.addmm(self.second, x.T, x)

    def statistics(self) -> Statistics:
        """The mean and the unbiased covariance."""
        mean = self.first / self.count
        return Statistics(mean, (self.second - self.first.outer(mean)) / (self.count - 1))


def _sha256(images: Rows) -> str:
    content = hashlib.sha256(repr(images.shape).encode())
    for batch in chosen(images, len(images), BATCH_SIZE):
        content.update(batch.numpy().tobytes())
    return content.hexdigest()


def _cached_statistics(
    network: FeatureNetwork, images: Rows, data: str, folder: Path
) -> Statistics:
    """The statistics of images whose hash is `data`. A damaged cache file is computed again."""
    key = {"recipe": RECIPE, "data": data, "network": [network.name, network.side, network.sha256]}
    path = folder / f"{files.digest(key, {}).hex()}.safetensors"
    with contextlib.suppress(OSError, KeyError, SafetensorError):
        saved = safetensors.torch.load(path.read_bytes())
        if bytes(saved.pop(files.CHECKSUM).tolist()) == files.digest(key, saved):
            return Statistics(**saved)

    sums = FeatureSums()
    batches = chosen(images, len(images), BATCH_SIZE)
    for batch in progress(batches, len(images), f"Training set in {network.name}"):
        sums.add(network.features([batch], len(batch)))
    statistics = sums.statistics()
    try:
        with locked(folder, seconds=60):
            write_whole(path, files.with_checksum(key, statistics._asdict()))
    except (OSError, RevgenError) as error:
        log.warning(f"The training set's statistics were not cached: {error}")
    return statistics
