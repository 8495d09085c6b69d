"""The scores of samples, and the search for copies, against direct computations."""

import numpy as np
import pytest
import torch
from scipy import linalg
from scipy.spatial.distance import cdist

from revgen.evaluation import memorisation, quality
from tests.models import random_images


def test_the_scores_follow_their_definitions():
    """The samples are too narrow, so that precision and recall cannot change places unseen."""
    drawn, target = 0.5 * torch.randn(150, 6) + 0.3, torch.randn(150, 6)
    a, b = drawn.double().numpy(), target.double().numpy()

    def kernel(x, y):
        k = (x @ y.T / 6 + 1) ** 3
        return k[~np.eye(150, dtype=bool)].mean() if x is y else k.mean()

    def inside(x, y):
        return (cdist(x, y) <= np.sort(cdist(y, y))[:, 3]).any(1).mean()

    p, q = np.cov(a.T), np.cov(b.T)
    gap = ((a.mean(0) - b.mean(0)) ** 2).sum()
    expected = {
        "frechet": gap + np.trace(p + q - 2 * linalg.sqrtm(p @ q)),
        "kid": kernel(a, a) + kernel(b, b) - 2 * kernel(a, b),
        "precision": inside(a, b),
        "recall": inside(b, a),
    }
    assert quality.compare(drawn, target) == pytest.approx(expected)
    assert expected["precision"] > 0.9 > 0.5 > expected["recall"]


def test_the_neighbours_are_the_nearest_in_any_batches_and_near_duplicates_do_not_hide_a_copy(
    monkeypatch,
):
    monkeypatch.setattr(memorisation, "ENTRIES", 1)
    distinct = random_images(30, (3, 5, 4))
    images = random_images(6, (3, 5, 4), seed=1)
    images[0], images[1] = distinct[29] ^ 7, distinct[20, ..., ::-1]
    again = np.concatenate([distinct, distinct, distinct ^ 1])
    found, ratios = memorisation.neighbours(images, again, lambda x: torch.as_tensor(x).double())

    both, rows = np.concatenate([distinct, distinct[..., ::-1]]), distinct.reshape(30, -1)
    distances = cdist(images.reshape(6, -1), both.reshape(60, -1))
    spacing = np.sort(cdist(rows, rows))[distances.argmin(1) % 30, 1]
    assert np.array_equal(found // 2, both[distances.argmin(1)] // 2)
    np.testing.assert_allclose(ratios, distances.min(1) / spacing, atol=0.015)
    assert (ratios < memorisation.COPY).tolist() == [True, True, False, False, False, False]
