import os

import pytest
import torch

import revgen
from tests.models import random_model

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Every test is seeded, runs in a folder of its own, and has a home of its own."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    home = tmp_path_factory.mktemp("home")
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(home))


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """The folder of a short run on the demo images at 12 pixels."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    revgen.train(
        "demo", size=12, widths=[32], components=2, max_steps=300, batch_size=32, out=folder
    )
    return folder


@pytest.fixture(scope="session")
def trained(trained_run):
    return revgen.load(trained_run, "cpu")


@pytest.fixture
def saved_model(tmp_path):
    random_model((1, 6, 6)).save(tmp_path / "saved")
    return tmp_path / "saved"
