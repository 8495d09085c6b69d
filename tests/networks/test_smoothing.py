import numpy as np
import torch
from scipy import ndimage

from revgen.networks.smoothing import FADE, TENSION, interpolated


def test_the_interpolation_minimises_its_energy():
    random = np.random.default_rng(0)
    x, is_known = random.normal(size=(9, 7)), random.random((9, 7)) > 0.3
    impulses = np.eye(63).reshape(63, 9, 7)
    laplacian = -np.array([ndimage.laplace(e, mode="nearest").ravel() for e in impulses])
    energy = laplacian @ laplacian + TENSION * laplacian + FADE * np.eye(63)
    known, expected = is_known.ravel(), x.flatten()
    pull = energy[~known][:, known] @ expected[known]
    expected[~known] = -np.linalg.solve(energy[~known][:, ~known], pull)

    hidden = torch.tensor(np.where(is_known, x, np.nan))[None, None]
    found = interpolated(hidden, torch.tensor(is_known)[None, None])
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-3)
