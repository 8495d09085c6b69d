"""The choice of a model's default guidance and temperature."""

import numpy as np
import pytest

import revgen
from revgen.images import tuning
from revgen.images.sampling import Defaults
from tests.models import random_images


def test_it_finds_the_side_on_which_the_real_images_lie(trained, monkeypatch):
    """The "real" images are the model's own, at known settings and from other noise."""
    weak, strong = (
        tuning.best_defaults(trained, trained.sample(512, seed=1, guidance=g)) for g in (1, 1.625)
    )
    assert weak.guidance < Defaults().guidance < strong.guidance
    monkeypatch.setattr(tuning, "GUIDANCE_INCREMENT", 0)  # Either setting can mimic the other.
    cool, warm = (
        tuning.best_defaults(trained, trained.sample(512, seed=1, temperature=t))
        for t in (0.7, 1.1)
    )
    assert cool.temperature < Defaults().temperature < warm.temperature


@pytest.mark.parametrize(("batch_size", "is_tuned"), [(4, False), (16_384, True)])
def test_a_run_stores_its_choice_unless_it_is_too_short(batch_size, is_tuned, monkeypatch):
    monkeypatch.setattr(tuning, "best_defaults", lambda *_: Defaults(2, 0.75))
    images = random_images(64, (1, 2, 2))
    revgen.train(images, widths=[4], max_steps=2, batch_size=batch_size, previews=0, out="run")
    assert revgen.load("run").defaults == (Defaults(2, 0.75) if is_tuned else Defaults())


def test_a_model_of_pairs_stays_unguided(monkeypatch):
    monkeypatch.setattr(tuning, "best_defaults", lambda *_: Defaults(2, 0.75))
    images = random_images(64, (1, 2, 2))
    options = {"widths": [4], "max_steps": 2, "batch_size": 16_384, "previews": 0}
    assert revgen.train(images, given=images, **options).defaults == Defaults(1, 1)


def test_constant_images_have_a_finite_distance(trained):
    blank = tuning.statistics(trained, np.zeros((3, *trained.shape), np.uint8))
    assert tuning.distance(blank, blank) == 0
    assert 0 < tuning.distance(tuning.statistics(trained, trained.sample(3)), blank) < np.inf


def test_only_textured_8_bit_images_get_a_single_gaussian():
    textured = random_images(8, (3, 8, 8))
    on_white = np.pad(textured, ((0, 0), (0, 0), (0, 4), (0, 4)), constant_values=255)
    sets = textured, on_white, textured.astype(np.uint16)
    assert [revgen.ImageModel.for_images(x, [4]).spec.components for x in sets] == [1, 2, 2]
