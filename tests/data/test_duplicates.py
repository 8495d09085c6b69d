import io

import numpy as np
import pytest
from PIL import Image

from tests.data.folders import noise, read

DEMO = read("demo").train[:1000]


def jpeg(x, quality):
    Image.fromarray(x).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def resized(x, side):
    return np.asarray(Image.fromarray(x).resize((side, side)).resize(x.shape))


def frame(x, number):
    """Of a burst: moved by a fraction of a pixel, a little brighter, and with its own noise."""
    moved = Image.fromarray(x).rotate(0, Image.BILINEAR, translate=(number / 10, 0))
    return (np.asarray(moved) * 0.9 + number + noise(number, x.shape) / 20).astype(np.uint8)


@pytest.mark.parametrize(
    ("pictures", "again"),
    [
        (noise(0, (40, 8, 8)), lambda x, i: jpeg(x, 89 + i)),
        (DEMO[:40, 0], lambda x, i: jpeg(x, 30 + 6 * i)),
        (DEMO[:40, 0], lambda x, i: resized(x, 19 + 3 * i)),
        (DEMO[:40, 0], frame),
        (DEMO[:40, 0], lambda x, i: 1013 + (x + noise(i, x.shape) / 50) / 1e5),
    ],
)
def test_near_duplicates_stay_on_one_side(pictures, again):
    images = read(np.array([again(x, i) for x in pictures for i in range(10)]))
    held = images.held_out.reshape(40, 10).sum(1)
    assert set(held) == {0, 10}
    assert 30 < len(np.unique(images.rows.groups)) <= 40


def test_distinct_images_of_one_kind_are_still_split_one_in_twenty():
    images = read(DEMO)
    assert abs(len(images.val) - 50) < 28  # four standard deviations of the binomial
    assert len(np.unique(images.rows.groups)) > 800


def test_similar_garments_are_not_taken_for_copies_of_held_out_ones():
    """Trousers are all alike, and loose links would chain them into one group."""
    demo = read("demo")
    groups = read(np.concatenate([demo.train, demo.val])).rows.groups
    assert np.isin(groups[:6000], groups[6000:]).mean() < 0.02


def test_a_background_that_all_share_makes_no_duplicates():
    images = read(noise(0, (1, 8, 8)) * 0.9 + noise(1, (100, 8, 8)) * 0.02)
    assert len(np.unique(images.rows.groups)) == 100


def test_a_large_group_is_no_likelier_to_be_held_out_than_an_image():
    images = read(
        (noise(0, (400, 1, 8, 8)) // 2 + noise(1, (400, 10, 8, 8)) // 128).reshape(-1, 8, 8)
    )
    assert abs(len(images.val) / 10 - 20) < 18
