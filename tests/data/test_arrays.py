import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from revgen import ImageDataModule, RevgenError
from tests.models import random_images

COLOUR = random_images(200, (3, 6, 8))
FORMS = {
    "tensor": torch.tensor(COLOUR),
    "channels last": COLOUR.transpose(0, 2, 3, 1),
    "labelled floats": TensorDataset(torch.tensor(COLOUR) / 255, torch.zeros(200)),
    "pictures": [Image.fromarray(x.transpose(1, 2, 0)) for x in COLOUR],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_images(form):
    expected, found = ImageDataModule(COLOUR).images, ImageDataModule(FORMS[form]).images
    assert np.array_equal(found.train, expected.train)
    assert np.array_equal(found.val, expected.val)


def test_grey_needs_no_channel_axis():
    assert np.array_equal(ImageDataModule(COLOUR[:1, 0]).images.train, COLOUR[:1, :1])


def test_some_are_held_out_and_copies_stay_on_one_side():
    images = ImageDataModule(np.concatenate([COLOUR, COLOUR])).images
    assert 4 <= len(images.val) <= 50
    assert len(images.train) + len(images.val) == 400
    assert not {x.tobytes() for x in images.train} & {x.tobytes() for x in images.val}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (COLOUR / 127.5 - 1, "floats from 0 to 1"),
        (COLOUR.astype(np.int64), "int64"),
        (COLOUR[:0], "no images"),
        (COLOUR.reshape(200, -1), r"shape \(144,\)"),
        (iter(COLOUR), "with a length"),
    ],
)
def test_ambiguous_data_is_refused(data, message):
    with pytest.raises(RevgenError, match=message):
        ImageDataModule(data).prepare_data()
