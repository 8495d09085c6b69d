"""Every preset for images trains, once it is made small."""

import pytest

import revgen
from revgen.cli import main
from tests.training.runs import config

SMALL = ["data=demo", "data.size=4", "data.batch_size=8", "trainer.max_steps=1", "previews=0"]


@pytest.mark.parametrize(
    ("choice", "key", "value"),
    [
        ("experiment=laptop", "widths", [64, 96, 128]),
        ("experiment=cifar10", "widths", [128, 192, 256]),
        ("experiment=gpu_64", "widths", [96, 160, 256]),
        ("experiment=gpu_128", "widths", [64, 128, 192, 256]),
        ("experiment=likelihood", "objective", "likelihood"),
        ("model=textbook", "autoregressive", False),
    ],
)
def test_a_preset_reaches_the_saved_model(choice, key, value):
    main(["train", choice, *SMALL, "trainer.accelerator=cpu", "out=run"])
    model = revgen.load("run")
    assert model.describe()[key] == config("run")["model"][key] == value
    assert model.sample(1).shape == (1, 1, 4, 4)
