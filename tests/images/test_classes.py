"""Models with classes."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

import revgen
from tests.models import levels_apart, random_model


def test_a_label_chooses_its_class_and_none_draws_from_all():
    labels = torch.arange(64) % 2
    images = (50 + 150 * labels.view(-1, 1, 1, 1) + torch.randint(9, (64, 1, 4, 4))).byte()
    model = revgen.ImageModel.for_images(images, [16], classes=["dark", "light"])
    module = revgen.ReversalModule(model)
    batches = DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True)
    Trainer(max_steps=300, accelerator="cpu", barebones=True).fit(module, batches)
    model = module.average

    def light_share(label):
        return (model.sample(200, label=label).float().mean((1, 2, 3)) > 128).float().mean()

    assert light_share("dark") < 0.1 < 0.3 < light_share(None) < 0.7 < 0.9 < light_share("light")


def test_class_guidance_moves_a_step_by_the_gap_to_the_null_class():
    """A grey pixel is one group, so the two means do not depend on any drawn value."""
    model = random_model((1, 1, 1), classes=["a", "b"], components=1).double()
    x_next = torch.randn(5, 1, 1, 1, dtype=torch.float64)

    def mean(**options):
        return model.chain(guidance=1, **options)[1].decode(x_next, torch.zeros_like(x_next))

    gap = mean(label="b") - mean()
    assert gap.abs().min() > 1e-6
    torch.testing.assert_close(mean(label="b", class_guidance=1.5), mean(label="b") + 1.5 * gap)


def test_a_step_with_class_guidance_is_still_inverted_exactly():
    model = random_model((3, 4, 5), classes=["a"]).double()
    step, (x_next, z) = model.chain(label="a", class_guidance=2)[0], torch.randn(2, 3, 3, 4, 5)
    u = step.decode(x_next.double(), z)
    torch.testing.assert_close(step.encode(x_next.double(), u).float(), z)
    assert levels_apart(model.sample(4, label="a", class_guidance=2), model.sample(4, label="a"))


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "Name one with label"), ({"label": "a", "exact": True}, "exact")]
)
def test_class_guidance_needs_a_label_and_the_guided_chain(options, cause):
    with pytest.raises(revgen.RevgenError, match=cause):
        random_model((1, 4, 4), classes=["a"]).sample(1, class_guidance=1, **options)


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
