"""Inpainting, upscaling and translating, on pictures smaller and larger than the model."""

from pathlib import Path

import numpy as np
import pytest

import revgen
from revgen.images import tiles
from tests.data.folders import noise, save
from tests.models import levels_apart, random_images, random_model

FORMAT_1 = Path(__file__).parent / "fixtures/format_1/colour"
FAST = {"steps": 1, "guidance": 1}


@pytest.fixture(scope="module")
def model():
    return random_model((3, 8, 8), [8], repair=0.5)


def reduced(images, factor):
    x = np.asarray(images, np.float64)
    return x.reshape(*x.shape[:-2], -1, factor, x.shape[-1] // factor, factor).mean((-3, -1))


@pytest.mark.parametrize("side", [2, 7, 8, 12, 28, 32, 64])
@pytest.mark.parametrize("factor", [1, 2, 8])
def test_the_middles_of_tiles_cover_an_axis_once_and_lie_on_whole_blocks(side, factor):
    for length in range(side, side + 20 * factor, factor) if factor <= side else [side]:
        places, spans = np.arange(length), tiles.spans(length, side, factor)
        assert np.array_equal(np.concatenate([places[x.whole][x.inner] for x in spans]), places)
        assert all(len(places[x.whole]) == side for x in spans)
        assert not any(x.whole.start % factor or x.middle.start % factor for x in spans)


@pytest.mark.parametrize("size", [(5, 6), (8, 8), (21, 13)])
def test_known_pixels_are_unchanged_and_draws_differ(model, size):
    images, mask = random_images(2, (3, *size)), noise(1, (2, *size)) > 150
    drawn = revgen.inpaint(model, images, mask, n=2, **FAST).numpy()
    holes = np.broadcast_to(mask[:, None], images.shape)
    assert all(np.array_equal(drawn[:, j][~holes], images[~holes]) for j in range(2))
    assert (drawn[:, 0] != drawn[:, 1])[holes].mean() > 0.8
    alone = revgen.inpaint(model, images[1:], mask[1], n=2, first=1, batch_size=3, **FAST)
    assert abs(alone.numpy()[0].astype(int) - drawn[1]).max() <= 2


def test_draws_come_in_pairs_whose_noise_cancels_in_their_mean():
    """An untrained model with one component is linear in its noise."""
    field = np.random.default_rng(0).normal(size=(8, 1, 4, 4))
    draws = revgen.upscale(
        revgen.ImageModel.for_images(field, [4], 1), field[:1, :, :2, :2], n=4, **FAST
    )[0]
    assert (draws[0] - draws[2]).abs().mean() > 0.1
    np.testing.assert_allclose(draws[:2].mean(0), draws[2:].mean(0), atol=1e-4)


def test_a_picture_of_the_models_size_is_one_sample(model):
    images, mask = random_images(3, (3, 8, 8)), noise(1, (8, 8)) > 150
    assert (
        levels_apart(
            revgen.inpaint(model, images, mask, seed=2),
            model.sample(3, seed=2, known=images, mask=mask),
        )
        <= 1
    )


def test_each_tile_sees_what_its_neighbours_drew(model, monkeypatch):
    """In place of the network, each hole takes the greatest known value of its tile, plus one."""

    def draw(model, sampling, inputs):
        for _, tile in inputs:
            top = tile.known.masked_fill(tile.missing > 0, 0).amax((2, 3), True)
            yield tile.known.where(tile.missing == 0, top + 1)

    monkeypatch.setattr(tiles, "draw", draw)
    row = revgen.inpaint(model, np.full((1, 3, 8, 2), 100, np.uint8), extend=(0, 0, 0, 22))[0, 0, 0]
    assert row.tolist() == [100] * 2 + [101] * 4 + [102] * 4 + [103] * 4 + [104] * 4 + [105] * 6


@pytest.mark.parametrize(
    ("size", "factor"), [((2, 2), None), ((1, 3), 2), ((5, 3), 4), ((2, 1), 8)]
)
def test_an_enlargement_reduced_again_is_its_input(model, size, factor):
    small = random_images(3, (3, *size))
    small[0], small[1, 0] = 255, 1  # At the ends of the range, no plain shift would do.
    large = revgen.upscale(model, small, factor, **FAST)
    assert np.array_equal(reduced(large, factor or 4), small)
    assert large[2].float().diff()[..., ::2].abs().mean() > 3


def test_floats_are_enlarged_and_their_nan_are_filled():
    field = np.random.default_rng(0).normal(1013, 0.01, (8, 2, 4, 4))
    model = revgen.ImageModel.for_images(field, [8])
    np.testing.assert_allclose(
        reduced(revgen.upscale(model, field, 2, **FAST), 2), field, rtol=1e-12
    )
    gappy = np.where(np.eye(4), np.nan, field)
    filled = revgen.inpaint(model, gappy, **FAST).numpy()
    assert np.array_equal(np.where(np.eye(4), np.nan, filled), gappy, equal_nan=True)
    assert abs(filled - 1013).max() < 0.1
    np.save("gappy.npy", gappy)
    assert np.array_equal(revgen.inpaint(model, "gappy.npy", **FAST), filled)


def test_a_model_of_format_1_keeps_to_what_is_known():
    model = revgen.load(FORMAT_1, "cpu")
    hole = np.zeros((12, 12), bool)
    hole[1::4, 2::4] = True
    dark, light = (
        revgen.inpaint(model, np.full((1, 3, 12, 12), level, np.uint8), hole, n=8)
        .numpy()[..., hole]
        .mean()
        for level in (30, 220)
    )
    assert light - dark > 100
    small = random_images(2, (3, 3, 5))
    assert np.array_equal(reduced(revgen.upscale(model, small, 2, **FAST), 2), small)


def test_files_give_what_their_arrays_give(model):
    pixels, hole = noise(0, (9, 11, 3)), noise(1, (9, 11)) > 150
    expected = revgen.inpaint(model, pixels.transpose(2, 0, 1)[None], hole, **FAST)
    clear = save("clear.png", np.dstack([pixels, np.uint8(255) * ~hole]))
    white_on_clear = save("layer.png", np.dstack([np.full_like(pixels, 255), np.uint8(255) * hole]))
    np.save("hole.npy", hole)
    for mask in save("mask.png", hole), save("ones.png", hole.astype(np.uint16)), "hole.npy", hole:
        assert revgen.inpaint(model, save("a.png", pixels), mask, **FAST).equal(expected)
    assert revgen.inpaint(model, clear, **FAST).equal(expected)
    with pytest.raises(revgen.RevgenError, match="may be the hole or all the rest"):
        revgen.inpaint(model, "pics/a.png", white_on_clear)


@pytest.mark.parametrize(
    ("pixels", "loss"),
    [
        (noise(0, (4, 4, 3)), "colour"),
        (noise(0, (4, 4, 2)), "transparency"),
        (noise(0, (4, 4)).astype(np.uint16), "more than 8 bits"),
    ],
)
def test_a_file_that_would_lose_what_it_has_is_refused(pixels, loss):
    with pytest.raises(revgen.RevgenError, match=rf"a\.png has {loss}"):
        revgen.upscale(random_model((1, 4, 4)), save("a.png", pixels), 2)


def test_a_model_too_narrow_for_margins_still_finishes():
    images = random_images(1, (1, 3, 8))
    assert revgen.inpaint(random_model((1, 3, 8)), images, extend=(0, 4, 0, 0), **FAST).shape == (
        1,
        1,
        7,
        8,
    )


def test_a_model_of_crops_translates_any_size_at_the_scale_of_its_training():
    """The inputs are negatives at half the size, of pictures whose sizes all differ."""

    def pair(seed, height, width):
        small = noise(seed, (height, width))
        return small.repeat(2, 0).repeat(2, 1), 255 - small

    for i in range(12):
        for pixels, folder in zip(pair(i, 8 + i, 30 - i), ("targets", "inputs"), strict=True):
            save(f"{i}.png", pixels, folder=folder)
    model = revgen.ImageDataModule("targets", given="inputs", crop=4).new_model(widths=[8])
    target, given = pair(99, 5, 7)
    drawn = revgen.translate(model, given[None, None], n=4).float().mean(1)[0, 0].numpy()
    assert np.corrcoef(drawn.ravel(), target.ravel())[0, 1] > 0.8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: revgen.inpaint(m, x), "nothing to draw"),
        (lambda m, x: revgen.inpaint(m, x, np.ones((3, 5, 5), bool)), "mask has 3 rows, for 2"),
        (lambda m, x: revgen.inpaint(m, x, extend=10_000), "the limit is 120,000,000"),
        (lambda m, x: revgen.inpaint(m, x, extend=5000, n=1024), "more memory"),
        (lambda m, x: revgen.upscale(m, x), "factor=2, 4 or 8"),
        (lambda m, x: revgen.upscale(m, x, 3), "Choose from: 2, 4, 8"),
        (lambda m, x: revgen.translate(m, x), "not trained on pairs"),
    ],
)
def test_mistakes_are_refused(model, call, message):
    with pytest.raises(revgen.RevgenError, match=message):
        call(model, random_images(2, (3, 5, 5)))


def test_a_wrong_count_is_reported_under_the_name_that_was_given():
    model = random_model((1, 4, 4))
    with pytest.raises(revgen.RevgenError, match="small has 3 rows"):
        model.bits_per_dim(random_images(2, (1, 4, 4)), small=random_images(3, (1, 2, 2)))
    with pytest.raises(revgen.RevgenError, match=r"one number or \[top,bottom,left,right\]"):
        revgen.inpaint(model, model.sample(1), extend=[1, 2])


def test_a_model_of_16_bit_inputs_refuses_an_8_bit_file():
    given = random_images(32, (1, 4, 4))
    model = random_model((1, 4, 4), given=given.astype(np.uint16) * 9)
    save("deep.png", given[0, 0].astype(np.uint16))
    save("shallow.png", given[0, 0])
    assert revgen.translate(model, "pics/deep.png").shape == (1, 1, 4, 4)
    with pytest.raises(revgen.RevgenError, match=r"shallow\.png is not 16-bit"):
        revgen.translate(model, "pics/shallow.png")
