"""Classes, known pixels, small images and paired images as conditions."""

import numpy as np
import pytest
import torch

import revgen
from revgen.images import masks
from revgen.networks.interface import NOTHING_KNOWN
from tests.models import levels_apart, perturb, random_images, random_model

RANDOM = np.random.default_rng(0)
SHAPE = (3, 8, 8)
IMAGES = random_images(4, SHAPE, seed=1)
HOLE = np.pad(np.ones((4, 3), bool), ((2, 2), (1, 4)))
SMALL = IMAGES.reshape(4, 3, 4, 2, 4, 2).mean((3, 5)).round().astype(np.uint8)
each_kind_of_model = pytest.mark.parametrize("repair", [0, 0.5])


def test_each_image_has_its_own_label_and_the_list_repeats():
    model = random_model((1, 4, 4), classes=["a", "b"])
    model.network.labels.weight *= 30
    a, b = (model.sample(4, label=name) for name in "ab")
    assert levels_apart(a, b) > 1
    assert (
        levels_apart(model.sample(4, label=["b", "a"]), torch.stack([b[0], a[1], b[2], a[3]])) <= 1
    )
    with pytest.raises(revgen.RevgenError, match="label has 2 rows, for 4 images"):
        model.bits_per_dim(a, label=["b", "a"])


def test_classes_are_drawn_by_their_frequencies_from_each_images_own_stream():
    labels = ["rare"] * 10 + ["common"] * 440 + [None] * 50
    data = revgen.ImageDataModule(list(zip(random_images(500, (1, 2, 2)), labels, strict=True)))
    model = perturb(data.new_model(widths=[8]))
    model.network.labels.weight *= 30
    drawn = model.sample(2000)
    for name, share in {"rare": 0.02, "common": 0.88}.items():
        same = (drawn.int() - model.sample(2000, label=name)).abs().amax((1, 2, 3)) == 0
        assert same.float().mean() == pytest.approx(
            share, abs=4 * (share * (1 - share) / 400) ** 0.5
        )
    assert levels_apart(model.sample(50, first=1950, batch_size=7), drawn[1950:]) <= 1


@each_kind_of_model
def test_what_lies_under_a_mask_is_never_read(repair):
    model = random_model(SHAPE, repair=repair)
    drawn = model.sample(4, known=IMAGES, mask=HOLE)
    assert drawn.equal(model.sample(4, known=IMAGES * ~HOLE, mask=HOLE))
    assert np.array_equal(drawn.numpy()[..., ~HOLE], IMAGES[..., ~HOLE])
    assert (drawn != model.sample(4, known=~IMAGES, mask=HOLE)).numpy()[..., HOLE].mean() > 0.5


def test_a_model_that_can_repair_draws_the_same_when_nothing_is_known():
    """Training gives its plain images such a condition, and sampling gives them none."""
    model = random_model(SHAPE, repair=0.5)
    nothing = model.condition(None, 4)._replace(
        known=torch.randn(4, *SHAPE), missing=torch.full((4, 1, 8, 8), 4.0)
    )
    z, sampling = torch.randn(4, *model.noise_shape()), revgen.images.sampling.Sampling()
    torch.testing.assert_close(
        sampling.render(model, z, nothing),
        sampling.render(model, z, model.condition(None, 4)),
        atol=1e-4,
        rtol=0,
    )


@each_kind_of_model
def test_conditions_lower_the_bits_by_what_they_tell_and_codes_return_under_them(repair):
    """Uniform noise costs 8 bits a value, and a small image or a mask gives away some of them."""
    model, no_hole = (
        revgen.ImageModel.for_images(IMAGES, [8], 1, repair=repair),
        np.zeros((8, 8), bool),
    )
    plain = model.bits_per_dim(IMAGES).mean()
    assert model.bits_per_dim(IMAGES, mask=no_hole).mean() < 0.1 * plain
    assert 0.75 * plain < model.bits_per_dim(IMAGES, small=SMALL).mean() < 0.9 * plain
    z = perturb(model).encode(IMAGES, mask=HOLE, steps=1)
    assert np.array_equal(model.decode(z, known=IMAGES * ~HOLE, mask=HOLE), IMAGES)


def test_an_untrained_model_of_pairs_is_the_linear_posterior():
    """x is N(0, 1) and its input is x plus noise of spread 1/2, beside an unrelated channel."""
    x = RANDOM.normal(size=(2000, 1, 2, 2))
    given = np.concatenate([x + RANDOM.normal(size=x.shape) / 2, RANDOM.normal(size=x.shape)], 1)
    revgen.ImageModel.for_images(x, [8], 1, given=given).save("saved")
    draws = revgen.load("saved").sample(2000, given=given, exact=True).numpy()
    assert np.std(draws - 0.8 * given[:, :1]) == pytest.approx(0.2**0.5, rel=0.05)


def test_training_shows_its_share_of_images_with_each_kind_of_known_part():
    x = torch.randn(2000, 1, 16, 16)
    known, missing = masks.random_known(x, 0.0, 0.4, None)
    assert (missing < NOTHING_KNOWN).flatten(1).any(1).float().mean() == pytest.approx(
        0.4, abs=0.05
    )
    assert known[missing == 0].equal(x[missing == 0])
    for level in 1, 2, 3:
        side = 2**level
        means = (
            x.view(-1, 1, 16 // side, side, 16 // side, side)
            .mean((3, 5), True)
            .expand(-1, -1, -1, side, -1, side)
        )
        assert (missing == level).any()
        torch.testing.assert_close(
            known[missing == level], means.reshape(x.shape)[missing == level]
        )


def test_fine_tuning_adds_the_inputs_for_known_pixels_and_trains_them():
    model = random_model((1, 4, 4))
    model.save("plain")
    before = model.sample(4)
    model.set_repair(0.5)
    assert model.sample(4).equal(before)
    revgen.train(random_images(20, (1, 4, 4)), init="plain", repair=1, max_steps=3, out="tuned")
    assert all(level.hint.abs().max() > 0 for level in revgen.load("tuned").network.levels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": HOLE}, "known and mask together"),
        ({"known": IMAGES, "mask": HOLE[1:]}, r"mask has the shape \(7, 8\)"),
        ({"small": IMAGES[..., :3, :3]}, "a half, a quarter or an eighth"),
        ({"given": IMAGES}, "not trained on pairs"),
    ],
)
def test_impossible_conditions_are_refused(options, message):
    with pytest.raises(revgen.RevgenError, match=message):
        random_model(SHAPE).sample(1, **options)
