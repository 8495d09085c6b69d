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
    "opaque alpha": np.pad(LAST, ((0, 0),) * 3 + ((0, 1),), constant_values=255),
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
        ([0.5, 0.25, np.ones(3), None], [None] * 4),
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
        (COLOUR / 127.5 - 1, "floats from 0 to 1"),
        (COLOUR.astype(np.int64), "int64"),
        (COLOUR[:0], "no images"),
        (COLOUR.reshape(60, -1), r"shape \(60, 144\)"),
        (COLOUR.reshape(10, 6, 12, 12), r"shape \(6, 12, 12\)"),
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
