"""Every preset for images trains, once it is made small."""

import pytest

import revgen
from revgen.cli import main
from tests.training.runs import config

SMALL = ["data=demo", "data.size=4", "data.batch_size=8", "trainer.max_steps=1", "previews=0"]
SMALL += ["model.widths=[8]"]


@pytest.mark.parametrize(
    ("choice", "key", "value"),
    [
        ("experiment=laptop", "size", "tiny"),
        ("experiment=cifar10", "size", "base"),
        ("experiment=gpu_128", "dropout", 0.1),
        ("experiment=likelihood", "objective", "likelihood"),
        ("model=textbook", "autoregressive", False),
    ],
)
def test_a_preset_reaches_the_saved_model(choice, key, value):
    main(["train", choice, *SMALL, "trainer.accelerator=cpu", "out=run"])
    model = revgen.load("run")
    assert (
        (model.describe() | model.describe()["network"])[key]
        == config("run")["model"][key]
        == value
    )
    assert model.sample(1).shape == (1, 1, 4, 4)
