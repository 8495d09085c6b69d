import shutil

import numpy as np
import pytest

from revgen.data.splitting import hold_out
from tests.data.folders import noise, read, save

IMAGES = noise(0, (2000, 3, 4, 4))


def contents(rows):
    return {image.tobytes() for image in rows[:]}


def test_one_in_twenty_is_held_out_and_copies_stay_on_one_side():
    images = read(np.concatenate([IMAGES, IMAGES]))
    assert abs(len(images.val) / 2 - 100) < 40  # four standard deviations of the binomial
    assert len(images.train) + len(images.val) == 4000
    assert not contents(images.train) & contents(images.val)


def test_the_split_survives_added_images_another_order_and_other_channels():
    few, many = read(IMAGES[:500]), read(IMAGES[::-1])
    assert contents(few.val) < contents(many.val)
    assert contents(few.train) < contents(many.train)
    assert np.array_equal(read(IMAGES[:500], channels=1).val.indices, few.val.indices)


@pytest.mark.parametrize(
    ("keys", "labels", "expected"),
    [
        ([1], [-1], []),
        ([1, 1, 1], [-1] * 3, []),
        ([1, 2**62, 2**63], [-1] * 3, [0]),
        ([1, 2, 2**62, 2**63, 2**61], [0, 1, 1, 1, 1], [1]),  # Class 0 keeps its only image.
        ([2**63 - i for i in range(10)], [-1] * 10, [9]),
        ([1, 2] + [2**63 - i for i in range(10)], range(12), [0, 1]),
    ],
)
def test_small_sets_keep_enough_on_each_side(keys, labels, expected):
    held = hold_out(np.array(keys, np.uint64), np.array(labels), len(set(keys)))
    assert np.flatnonzero(held).tolist() == expected


def test_the_fingerprint_follows_pixels_labels_and_split_but_not_the_place(tmp_path):
    for name in "a/1.png", "a/2.png", "b/1.png", "b/2.png":
        save(name)
    prints = [read("pics").fingerprint]
    assert read(shutil.copytree("pics", "copy")).fingerprint == prints[0]
    prints += [read("pics", size=4).fingerprint, read("pics", channels=1).fingerprint]
    for old, new in ("a/2.png", "b/0.png"), ("b", "c"), ("c/2.png", "c/val/2.png"):
        (tmp_path / "pics" / new).parent.mkdir(exist_ok=True)
        (tmp_path / "pics" / old).rename(tmp_path / "pics" / new)
        prints.append(read("pics").fingerprint)
    save("a/1.png", noise())
    assert len({*prints, read("pics").fingerprint}) == 7


def test_a_few_colour_images_among_grey_ones_get_a_remark(caplog):
    images = IMAGES[:50, :1].repeat(3, 1)
    images[-1] = IMAGES[-1]
    assert read(images).train.shape[1] == 3
    assert "Only 1 of 50" in caplog.text
