"""Fine-tuning a model on images of another size or number of channels."""

import numpy as np
import pytest
import torch

import revgen
from revgen.images.transfer import transfer
from tests.models import random_images, random_model


def demo(size, channels):
    """Windows on a mosaic of the images of training, so that their details keep their scale."""
    grey = revgen.ImageDataModule("demo", size=12).images.val[:64]
    return torch.tensor(np.tile(grey, (1, channels, 2, 2))[..., :size, :size])


@pytest.mark.parametrize(("size", "channels"), [(24, 1), (6, 1), (12, 3), (20, 4)])
def test_the_kept_weights_beat_an_untrained_model(trained, size, channels):
    images = demo(size, channels)
    fresh, adapted = (
        revgen.ImageModel.for_images(images, [32], classes=trained.classes) for _ in "ab"
    )
    assert transfer(trained, adapted) > 0.4
    with torch.no_grad():
        before, after = (m.loss(images, torch.Generator().manual_seed(0)) for m in (fresh, adapted))
    assert after < before


def test_luma_keeps_its_weights_when_channels_are_dropped():
    colour = random_model((3, 8, 8))
    grey = revgen.ImageModel.for_images(
        random_images(8, (1, 8, 8)), [8, 12], colour.spec.components
    )
    assert transfer(colour, grey) == 1
    old, new = (model.network.levels[0] for model in (colour, grey))
    assert new.read.weight.equal(old.read.weight[:, ::3])
    assert new.rungs[0].head.weight.equal(old.rungs[0].head.weight[:-3:3])


def test_a_run_takes_the_requested_shape_and_resumes(trained_run, capsys):
    options = {"size": [8, 16], "channels": 3, "batch_size": 4, "out": "run"}
    model = revgen.train("demo", init=trained_run, max_steps=2, **options)
    assert model.sample(1, label=model.classes[0]).shape == (1, 3, 8, 16)
    assert "of the weights are kept" in capsys.readouterr().out
    assert revgen.train(resume="run", max_steps=3).shape == (3, 8, 16)


def test_each_band_keeps_its_own_head_when_a_level_is_added():
    small = random_model((1, 4, 4))
    large = revgen.ImageModel.for_images(random_images(8, (1, 8, 8)), [8, 12], 2)
    transfer(small, large)
    old, new = (model.network.levels[1].rungs for model in (small, large))
    assert all(a.head.weight.equal(b.head.weight) for a, b in zip(old[1:], new, strict=True))
