import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """The caches of weights are empty, and nothing is fetched from outside."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("revgen.evaluation.features.INCEPTION_URL", (tmp_path / "absent").as_uri())
