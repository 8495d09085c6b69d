"""Models of any type and any number of channels, in the data's own units."""

import math

import numpy as np
import pytest
import torch

import revgen
from revgen.values import Values
from tests.models import perturb, random_images

RANDOM = np.random.default_rng(0)


def untrained(images, **options):
    return revgen.ImageModel.for_images(images, [8], components=1, **options)


@pytest.mark.parametrize(("channels", "dtype"), [(2, "u2"), (4, "u1"), (7, "i2"), (64, "i4")])
def test_integers_decode_exactly_after_saving(channels, dtype):
    limits = np.iinfo(dtype)
    images = RANDOM.integers(limits.min, limits.max, (20, channels, 3, 4), dtype, endpoint=True)
    images[0, :, 0, :2] = limits.min, limits.max
    model = perturb(untrained(images))
    model.save("saved")
    decoded = revgen.load("saved").decode(model.encode(images[:2], steps=2)).numpy()
    assert decoded.dtype == images.dtype
    assert np.array_equal(decoded, images[:2])


@pytest.mark.parametrize(("dtype", "spreads"), [("i4", [30, 9000]), ("f8", [1e-3, 50])])
def test_the_bits_of_gaussian_noise_are_its_entropy_in_the_datas_units(dtype, spreads):
    """An untrained model with one component is a Wiener filter, which is right for this data."""
    x = (1013 + RANDOM.normal(size=(2000, 2, 2, 2)) * np.reshape(spreads, (2, 1, 1))).astype(dtype)
    entropy = np.log2(np.multiply(spreads, math.sqrt(2 * math.pi * math.e))).mean()
    assert float(untrained(x).bits_per_dim(x).mean()) == pytest.approx(entropy, abs=0.05)


def test_samples_have_the_means_spreads_and_correlations_of_unlike_channels():
    mixed = RANDOM.normal(size=(500, 2, 2, 5)) @ RANDOM.normal(size=(5, 5))
    images = (mixed * [1e-3, 1, 40, 1e4, 5] + [1013, 0, -20, 1e6, 3]).transpose(0, 3, 1, 2)
    samples = untrained(images).sample(1000, exact=True).numpy()
    real, drawn = (np.moveaxis(x, 1, 0).reshape(5, -1) for x in (images, samples))
    assert (abs(drawn.mean(1) - real.mean(1)) < 0.1 * real.std(1)).all()
    np.testing.assert_allclose(drawn.std(1), real.std(1), rtol=0.1)
    np.testing.assert_allclose(np.corrcoef(drawn), np.corrcoef(real), atol=0.1)
    assert (drawn.max(1) > np.quantile(real, 0.995, axis=1)).all()  # Nothing is clipped.


def test_one_hot_pixel_spoils_no_scale():
    images = RANDOM.integers(0, 4000, (40, 1, 16, 16), np.uint16)
    before = untrained(images)
    images[0, 0, 0, 0] = 65535
    after = untrained(images)
    np.testing.assert_allclose(after.values.scale, before.values.scale, rtol=1e-3)
    torch.testing.assert_close(after.basis.std, before.basis.std, rtol=0.02, atol=0)


def test_a_constant_channel_and_one_of_rare_events_have_a_scale():
    images = np.zeros((40, 2, 16, 16), np.float32)
    images[0, 1, 0, 0] = 1e6
    assert Values.of(images).scale == pytest.approx((1e-3, 2 * images[:, 1].std()))


def test_a_fine_tuned_model_takes_the_type_and_the_units_of_its_new_data():
    untrained(random_images(20, (1, 4, 4))).save("bytes")
    kelvin = RANDOM.normal(290, 3, (20, 1, 4, 4)).astype(np.float32)
    samples = revgen.train(kelvin, init="bytes", max_steps=1, previews=0).sample(32)
    assert samples.dtype == torch.float32
    assert abs(samples.mean() - 290) < 1 < samples.std() < 5


def test_images_of_another_type_are_refused():
    with pytest.raises(revgen.RevgenError, match=r"must be uint16.*read_images\(like=model\)"):
        untrained(np.ones((4, 1, 2, 2), np.uint16)).encode(random_images(1, (1, 2, 2)))
