"""Models with classes."""

import numpy as np
import pytest
import torch

import revgen
from tests.models import levels_apart, random_model


def test_a_label_chooses_its_class_and_none_draws_from_all():
    labels = torch.arange(64) % 2
    images = (50 + 150 * labels.view(-1, 1, 1, 1) + torch.randint(9, (64, 1, 4, 4))).byte()
    model = revgen.ImageModel.for_images(images, [16], classes=["dark", "light"])
    optimizer, generator = torch.optim.Adam(model.parameters(), 5e-3), torch.Generator()
    for _ in range(200):
        optimizer.zero_grad()
        model.loss(images, generator, labels).backward()
        optimizer.step()

    def light_share(label):
        return (model.sample(200, label=label).float().mean((1, 2, 3)) > 128).float().mean()

    assert light_share("dark") < 0.1 < 0.3 < light_share(None) < 0.7 < 0.9 < light_share("light")


def test_new_classes_start_as_the_null_class_and_shared_ones_are_kept():
    old = random_model((1, 4, 4), classes=["a", "b"])
    new = old.with_classes(["b", "c"])
    assert levels_apart(old.sample(8, label="b"), old.sample(8)) > 0
    assert torch.equal(new.sample(8, label="b"), old.sample(8, label="b"))
    assert torch.equal(new.sample(8, label="c"), old.sample(8))
    assert torch.equal(old.with_classes([]).sample(8), old.sample(8))


def test_an_accent_matches_however_the_file_system_spelled_it():
    model = random_model((1, 4, 4), classes=["a", "e\u0301te\u0301"])
    assert np.array_equal(model.sample(2, label="été"), model.sample(2, label=model.classes[1]))


@pytest.mark.parametrize(
    ("classes", "cure"), [(["cat", "dog"], "'dog', 'cat'"), ([], "Leave it out")]
)
def test_an_unknown_label_is_refused_at_once(classes, cure):
    with pytest.raises(revgen.RevgenError, match=cure):
        random_model((1, 4, 4), classes=classes).batches(1, label="dogs")
