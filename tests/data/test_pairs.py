import numpy as np
import pytest

import revgen
from revgen.data import full_size, sources
from tests.data.folders import noise, save

TARGETS = noise(0, (12, 6, 10, 3))


def test_pairs_are_matched_by_name_and_files_without_a_partner_are_named():
    for i, pixels in enumerate(TARGETS):
        save(f"{i}.png", pixels)
        save(f"scans/{i + 1}.tif", TARGETS[(i + 1) % 12, ..., 0].astype(np.uint16), folder="inputs")
    images = sources.read("pics", given="inputs")
    assert len(images.rows) == 11
    assert np.array_equal(images.rows.inputs(), images.rows[:][:, :1])
    assert images.skipped == (
        "0.png (it has no input)",
        "scans/12.tif (an input that has no target)",
    )
    save("scans/1.tif", TARGETS[0, ..., 0].astype(np.uint16), folder="inputs")
    assert sources.read("pics", given="inputs").fingerprint != images.fingerprint


def test_pairs_that_cannot_be_matched_are_refused():
    with pytest.raises(revgen.RevgenError, match="12 images and 11 partners"):
        sources.read(TARGETS, given=TARGETS[1:])
    for i in range(2):
        save(f"{i}.png")
        save(f"{i}_noisy.png", folder="inputs")
    with pytest.raises(revgen.RevgenError, match="No two files have the same name"):
        sources.read("pics", given="inputs")


def test_two_partners_with_one_name_are_refused_for_pairs_and_for_masks():
    save("0.png")
    for name in "0.png", "0.bmp":
        save(name, folder="inputs")
    with pytest.raises(revgen.RevgenError, match="Two files are called '0'"):
        sources.read("pics", given="inputs")
    with pytest.raises(revgen.RevgenError, match="Two files are called '0'"):
        full_size.partner_reader("inputs", full_size.each_mask)


def test_pairs_are_cropped_anew_and_mirrored_together():
    y, x = np.indices((12, 20), np.int16)
    images = np.array([[y, x, np.full_like(x, i)] for i in range(3)])
    data = revgen.ImageDataModule(
        images, given=-images[:, :2], crop=[4, 6], flip=True, batch_size=64
    )
    batches = list(data.train_dataloader())
    crops, _, inputs = (np.concatenate(part) for part in zip(*batches, strict=True))
    assert np.array_equal(inputs, -crops[:, :2])
    assert 0.4 < (crops[:, 1, 0, 0] > crops[:, 1, 0, 1]).mean() < 0.6
    assert (np.ptp(crops[:, :2], axis=(2, 3)) == [3, 5]).all()
    assert [len(np.unique(crops[:, i].min((1, 2)))) for i in (0, 1)] == [9, 15]  # every place


def test_pairs_that_would_not_line_up_are_named():
    for i, size in enumerate([(6, 10), (3, 5), (6, 5)]):
        save(f"{i}.png")
        save(f"{i}.png", noise(i, size), folder="inputs")
    assert [line[:28] for line in sources.read("pics", given="inputs").skipped] == [
        "2.png (its input has other p"
    ]


def test_pictures_of_mixed_sizes_are_cropped_at_their_own_scale():
    pictures = [noise(i, size) for i, size in enumerate([(8, 30), (21, 9), (12, 12)])]
    for i, pixels in enumerate(pictures):
        save(f"{i}.png", pixels)
    windows = {
        window.tobytes()
        for x in pictures
        for window in np.lib.stride_tricks.sliding_window_view(x, (4, 4)).reshape(-1, 4, 4)
    }
    data = revgen.ImageDataModule("pics", crop=4)
    assert {crop.numpy().tobytes() for crop in next(iter(data.train_dataloader()))} <= windows
