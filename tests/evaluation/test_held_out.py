"""Calibration, dependence and the bound, on traces whose laws are known."""

import numpy as np
import pytest
import torch
from scipy import stats

from revgen.evaluation import held_out
from revgen.evaluation.calibration import BINS, Calibration
from revgen.evaluation.dependence import Dependence
from revgen.images.codes import Trace
from revgen.networks import haar
from tests.models import random_images, random_model


def filled(accumulator, z, x_next=None):
    """In batches of unequal sizes."""
    x_next = torch.randn_like(z) if x_next is None else x_next
    for part in slice(0, 7), slice(7, None):
        accumulator.add(Trace(z[part], x_next[part], None))
    return accumulator


def wave_correlation(a, b, wave=1):
    a, b = (np.cos(wave * np.pi * stats.norm.cdf(x.flatten())) for x in (a, b))
    return abs(stats.pearsonr(a, b).statistic)


def test_the_kolmogorov_distance_is_scipys_for_each_step_and_scale():
    z = torch.randn(200, 3, 3, 7, 8)
    z[:, 1] *= 1.5
    z[:, 2, :, :2, :2] += 1
    calibration = filled(Calibration(), z)
    finest, middle, coarsest = masks = torch.zeros(3, 7, 8, dtype=torch.bool)
    finest[4:], finest[:, 4:], middle[2:4, :4], middle[:4, 2:4], coarsest[:2, :2] = [True] * 5
    by_step = [stats.kstest(block.flatten(), "norm").statistic for block in z.unbind(1)]
    by_scale = [
        [stats.kstest(block[..., mask].flatten(), "norm").statistic for mask in masks]
        for block in z.unbind(1)
    ]
    np.testing.assert_allclose(calibration.kolmogorov(), by_step, atol=1 / BINS)
    np.testing.assert_allclose(calibration.kolmogorov_by_scale(), by_scale, atol=1 / BINS)


def test_the_histogram_is_numpys_and_keeps_the_far_tails():
    z = torch.randn(50, 2, 1, 4, 4, dtype=torch.float64)
    z[:2, 0, 0, 0, 0] = torch.tensor([-40.0, 40.0])
    expected = [np.histogram(stats.norm.cdf(b), 20, (0, 1), density=True)[0] for b in z.unbind(1)]
    np.testing.assert_allclose(filled(Calibration(), z).histogram(), expected)


def test_independent_noise_shows_no_dependence():
    dependence = filled(Dependence(), torch.randn(500, 2, 3, 8, 8))
    assert dependence.on_state().max() < 0.02
    assert dependence.within_groups().max() < 0.02


def test_dependence_on_the_state_is_seen_though_v_is_uniform_and_the_signs_differ_by_band():
    """For a correlation r of z and x, cos(pi Phi(z)) has r times its correlation with z itself."""
    x, z = torch.randn(2, 2000, 2, 1, 4, 4)
    signs = torch.tensor([1, 1, -1, -1])
    z[:, 1] = 0.6 * signs * x[:, 1] + 0.8 * z[:, 1]
    x[:, 0] = 0
    slope = stats.norm.expect(lambda z: -z * np.cos(np.pi * stats.norm.cdf(z))) * 2**0.5
    assert filled(Calibration(), z).kolmogorov().max() < 0.015
    found = filled(Dependence(), z, haar.inverse(x)).on_state()
    assert found.tolist() == pytest.approx([0, 0.6 * slope], abs=0.015)


def test_dependence_within_a_group_is_seen_in_side_and_in_size():
    """One block shares an offset within each image, and the other a scale."""
    z, shared = torch.randn(3000, 2, 1, 4, 4), torch.randn(3000, 1, 1, 1)
    z[:, 0] = 0.6 * shared + 0.8 * z[:, 0]
    z[:, 1] *= shared.exp()
    left, right = z[..., 0], z[..., 1]
    expected = [[wave_correlation(left[:, i], right[:, i], w) for w in (1, 2)] for i in (0, 1)]
    np.testing.assert_allclose(filled(Dependence(), z).within_groups(), expected, atol=0.025)
    assert expected[0][0] > 0.3 > 0.03 > expected[1][0]


def test_the_bound_and_its_error_are_those_of_each_images_bound_in_any_batches():
    model, images = random_model((3, 4, 6)), torch.tensor(random_images(11, (3, 4, 6)))
    each = model.bits_per_dim(images, steps=2, seed=5).numpy()
    scores, _ = held_out.score(model, [(x, {}) for x in images.split(4)], steps=2, seed=5)
    bits = scores["bits_per_dim"]
    assert bits["bound"] == pytest.approx(each.mean(), abs=1e-4)
    assert bits["standard_error"] == pytest.approx(stats.sem(each), abs=1e-4)
    assert sum(bits["by_block"]) == pytest.approx(bits["bound"])
