from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

from revgen import RevgenError
from tests.data.folders import noise, ramps, read, save

COLOUR = noise(0, (60, 3, 6, 8))
LAST = COLOUR.transpose(0, 2, 3, 1)
FORMS = {
    "tensor": torch.tensor(COLOUR),
    "channels last": LAST,
    "floats of one class": TensorDataset(torch.tensor(COLOUR) / 255, torch.zeros(60)),
    "pictures": [Image.fromarray(x) for x in LAST],
    "records": [{"image": x} for x in COLOUR],
}


def everything(images):
    """The images and their class names, in the source's order."""
    order = np.argsort([*images.train.indices, *images.val.indices])
    labels = np.concatenate([images.train.labels, images.val.labels])[order]
    names = [images.classes[label] if label >= 0 else None for label in labels]
    return np.concatenate([images.train, images.val])[order], names


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_set(form):
    images = read(FORMS[form])
    assert np.array_equal(everything(images)[0], COLOUR)
    assert images.fingerprint == read(COLOUR).fingerprint


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (COLOUR, COLOUR),
        (np.asfortranarray(LAST), COLOUR),
        ((LAST / 255).astype(np.float16), COLOUR),
        (COLOUR[:, 0], COLOUR[:, :1]),
        (LAST[..., :1], COLOUR[:, :1]),
    ],
)
def test_a_npy_file_has_its_channels_first_last_or_not_at_all(stored, expected):
    np.save("a.npy", stored)
    assert np.array_equal(everything(read("a.npy"))[0], expected)
    np.save("a.npy", stored[:7])
    assert np.array_equal(everything(read("a.npy"))[0], expected[:7])


@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "i2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [2, 4, 5, 64])
def test_any_channels_and_type_are_kept_as_they_are(channels, dtype):
    x = (noise(1, (12, channels, 6, 6)) - np.int16(100 * ("u" not in dtype))).astype(dtype)
    np.save("first.npy", x)
    np.save("last.npy", x.transpose(0, 2, 3, 1))
    for source in x, "first.npy", "last.npy":
        found = read(source)
        assert (found.spec.alpha, found.train[:].dtype.name) == (False, x.dtype.name)
        assert np.array_equal(everything(found)[0], x)


def test_floats_stay_floats_unless_they_are_8_bit_levels():
    assert read(COLOUR / 255).spec.dtype == "uint8"
    assert read(np.zeros((3, 4, 4))).spec.dtype == "float64"
    assert np.array_equal(everything(read(COLOUR / 256))[0], COLOUR / 256)


def test_measurements_are_reduced_by_their_means_whatever_their_offset():
    x = 1e6 + np.random.default_rng(0).normal(size=(3, 2, 8, 8)) / 1000
    means = x.reshape(3, 2, 4, 2, 4, 2).mean((3, 5))
    assert abs(everything(read(x, size=4))[0] - means).max() < 1e-8


def test_the_fourth_channel_of_an_array_is_never_taken_for_alpha():
    with pytest.raises(RevgenError, match="it has 4 channels, and the set has 3"):
        read(noise(0, (3, 4, 6, 6)), channels=3)


def test_a_npy_file_is_never_unpickled_and_a_cut_one_is_named():
    np.save("objects.npy", np.array([{}], object))
    np.save("cut.npy", COLOUR)
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:500])
    for name in "objects.npy", "cut.npy":
        with pytest.raises(RevgenError, match=f"Cannot read {name}"):
            read(name)


def test_arrays_are_resized_as_files_are():
    small = read(ramps(40, 120)[None], size=10).train[0].transpose(1, 2, 0).astype(int)
    assert abs(small - ramps(10, 30)[:, 10:20]).max() <= 2


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["=1+1", "../x", "007", "été, 2024"], ["=1+1", "../x", "007", "été, 2024"]),
        (torch.tensor([10, 2, -1, 2]), ["10", "2", None, "2"]),
        ([1.0, np.nan, np.ones(1) * 2, None], ["1", None, "2", None]),
    ],
)
def test_labels_become_class_names(labels, names):
    assert everything(read(list(zip(COLOUR[:4], labels, strict=True))))[1] == names


def test_a_torchvision_set_names_its_classes():
    for name in "ant/1.png", "bee/1.png", "cow/1.png":
        save(name)
    assert everything(read(Subset(ImageFolder("pics"), [2, 0])))[1] == ["cow", "ant"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (COLOUR * 1j, "real numbers"),
        (np.where(COLOUR > 250, np.nan, COLOUR), "Image 1 of the images .* NaN"),
        (np.ma.masked_greater(COLOUR, 250), "masked"),
        (list(zip(COLOUR, np.linspace(0, 1, 60), strict=True)), r"a label is 0\.\d+.*labels=false"),
        (COLOUR[:0], "no images"),
        (COLOUR.reshape(60, -1), r"shape \(60, 144\)"),
        (np.zeros((2, 20, 24, 30)), r"20 channels or 30.*data\.channels="),
        (np.zeros((2, 257, 4, 4)), "the limit is 256"),
        (np.broadcast_to(np.uint8(0), (1, 50_000, 50_000)), "120,000,000 pixels"),
        (LAST[0], r"shape \(6, 8, 3\)"),
        (["a.png"], "str"),
        (iter(COLOUR), "with a length"),
    ],
)
def test_ambiguous_data_is_refused(data, message):
    with pytest.raises(RevgenError, match=message):
        read(data)


def test_more_than_memory_should_hold_is_refused_before_any_work():
    with pytest.raises(RevgenError, match=r"GB of memory\. Lower data\.size"):
        read(np.broadcast_to(COLOUR[0], (10_000, 3, 6, 8)), size=1024)
