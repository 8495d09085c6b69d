from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from revgen import ImageDataModule, RevgenError
from tests.models import random_images

PIXELS = random_images(1, (6, 10, 3))[0]


def save(name, pixels=PIXELS, **options):
    path = Path("pics", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def read(**options):
    return ImageDataModule("pics", **options).images


def test_small_images_of_one_size_are_kept_as_they_are():
    save("a/b/one.PNG")
    assert np.array_equal(read().train, PIXELS.transpose(2, 0, 1)[None])


@pytest.mark.parametrize(("size", "expected"), [(None, (32, 32)), (5, (5, 5)), ([4, 9], (4, 9))])
def test_mixed_sizes_are_brought_to_one(size, expected):
    save("one.png")
    save("two.jpg", np.zeros((300, 200), np.uint8))
    assert read(size=size).train.shape == (2, 3, *expected)


def test_a_wide_image_is_cropped_to_its_centre_and_not_squeezed():
    save("one.png", np.pad(np.full((8, 16), 200, np.uint8), ((0, 0), (20, 20))))
    assert (read(size=8).train == 200).all()


def test_a_rotated_photo_is_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save("one.png", np.rot90(PIXELS), exif=exif)
    assert np.array_equal(read().train[0], PIXELS.transpose(2, 0, 1))


def test_16_bit_grey_is_scaled():
    save("one.png", PIXELS[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(read().train[0, 0], PIXELS[..., 0])


def test_transparency_is_white():
    save("one.png", np.dstack([PIXELS, np.zeros((6, 10), np.uint8)]))
    assert (read().train == 255).all()


def test_channels_follow_the_images_unless_set():
    save("one.png", PIXELS[..., :1].repeat(3, 2))
    assert (read().train.shape[1], read(channels=3).train.shape[1]) == (1, 3)
    save("one.png")
    luma = PIXELS @ [0.299, 0.587, 0.114]
    assert abs(read(channels=1).train[0, 0] - luma).max() < 0.51


def test_broken_files_are_named_and_hidden_ones_ignored():
    save("one.png")
    save(".thumbnails/one.png")
    Path("pics/cut.png").write_bytes(Path("pics/one.png").read_bytes()[:100])
    Path("pics/notes.txt").write_text("hello")
    assert len(read().train) == 1
    assert [reason.split()[0] for reason in read().skipped] == ["cut.png", "notes.txt"]


def test_a_validation_folder_is_never_trained_on():
    save("train/one.png")
    save("Val/shoes/two.png", 255 - PIXELS)
    assert np.array_equal(read().val, 255 - read().train)


def test_a_missing_or_empty_folder_is_refused():
    with pytest.raises(RevgenError, match="no folder pics"):
        read()
    Path("pics").mkdir()
    with pytest.raises(RevgenError, match="no readable images"):
        read()
