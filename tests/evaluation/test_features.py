"""Feature networks, with random weights and a hub that is a local socket."""

import hashlib
import socket
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants
from PIL import Image

from revgen import RevgenError
from revgen.evaluation import features, quality
from revgen.storage.hub import UnavailableError
from tests.models import random_images

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def test_cached_weights_give_the_networks_own_features_of_images_as_pillow_resizes_them():
    network = timm.create_model("resnet18").eval()
    cached = Path("hub/models--timm--resnet18.a1_in1k")
    for folder in "refs", f"snapshots/{'0' * 40}":
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("0" * 40)
    safetensors.torch.save_file(network.state_dict(), cached / folder / "model.safetensors")

    images = random_images(3, (1, 9, 12))
    loaded = features.load("resnet18", (1, 9, 12), CPU)
    found = loaded.features(torch.tensor(images).split(2), 3)

    pictures = (Image.fromarray(np.float32(image[0] / 255)) for image in images)
    resized = np.stack([picture.resize((64, 64), Image.BILINEAR) for picture in pictures])
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    inputs = torch.tensor((resized[:, None] - mean) / std).float()
    expected = network.forward_features(inputs).mean((2, 3))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not loaded.gives_fid


def test_a_hub_that_never_answers_is_given_up(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_: url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("revgen.storage.hub.PATIENCE", 0.1)
        with pytest.raises(UnavailableError, match="Timeout"):
            features.load("dinov2", (3, 8, 8), CPU)


def test_only_the_published_inception_file_is_read():
    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    torch.save(Trap(), "trap.pth")
    with pytest.raises(RevgenError, match="not the file that defines FID"):
        features.load("trap.pth", (3, 8, 8), CPU)
    assert not Path("sprung").exists()
    with pytest.raises(RevgenError, match="Download https"):
        features.load("inception", (3, 8, 8), CPU)


def test_inception_gives_its_pooled_features_and_the_name_fid(monkeypatch):
    kind = pytest.importorskip("torch_fidelity").FeatureExtractorInceptionV3
    torch.save({}, "empty.pth")
    with monkeypatch.context() as patch:
        patch.setattr(kind, "load_state_dict", lambda *_: None)
        network = kind("random", ["2048"], "empty.pth")
    torch.save(network.state_dict(), "random.pth")
    digest = hashlib.sha256(Path("random.pth").read_bytes()).hexdigest()
    monkeypatch.setattr(features, "INCEPTION_SHA256", digest)

    loaded, images = features.load("random.pth", (3, 8, 8), CPU), random_images(1, (3, 8, 8))
    found = loaded.features([torch.tensor(images)], 1)
    torch.testing.assert_close(found, network(torch.tensor(images))[0])
    assert "fid" in quality.compare(torch.randn(9, 2), torch.randn(9, 2), loaded.gives_fid)
