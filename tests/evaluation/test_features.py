"""Feature networks, with random weights and a hub that is a local socket."""

import functools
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
from torchvision import transforms

from revgen import RevgenError
from revgen.evaluation import features, quality
from revgen.storage.hub import UnavailableError
from tests.models import random_images
from tests.servers import serving

CPU = torch.device("cpu")


def cache(monkeypatch, key, network):
    """Put a network's weights in the hub's cache, as if they were the published ones."""
    published = features.HUB[key]
    folder = Path(f"hub/models--timm--{published.name}/snapshots/{published.revision}")
    folder.mkdir(parents=True)
    safetensors.torch.save_file(network.state_dict(), path := folder / "model.safetensors")
    with pytest.raises(RevgenError, match="does not have the SHA-256"):
        features.load(key, (3, 8, 8), CPU)
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setitem(features.HUB, key, published._replace(sha256=sha256))


def test_dinov2_large_resizes_images_and_positions_as_the_authors_of_fd_dinov2_do(monkeypatch):
    """The network is cut down to one narrow block, and keeps its 37 by 37 positions."""
    narrow = functools.partial(timm.create_model, depth=1, embed_dim=16, num_heads=2, init_values=1)
    monkeypatch.setattr(timm, "create_model", narrow)
    network = narrow("vit_large_patch14_dinov2.lvd142m").eval().requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(std=0.3)
    cache(monkeypatch, "dinov2_large", network)
    images = random_images(2, (3, 9, 12))
    found = features.load("dinov2_large", (3, 9, 12), CPU).features([torch.tensor(images)], 2)

    resize = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    prepare = transforms.Compose([resize, transforms.ToTensor(), normalise])
    x = torch.stack([prepare(Image.fromarray(image.transpose(1, 2, 0))) for image in images])
    grid = network.pos_embed[:, 1:].reshape(1, 37, 37, 16).permute(0, 3, 1, 2)
    grid = torch.nn.functional.interpolate(grid, scale_factor=16.1 / 37, mode="bicubic")
    patches = (network.patch_embed.proj(x) + grid).permute(0, 2, 3, 1).reshape(2, 256, 16)
    first = (network.cls_token + network.pos_embed[:, :1]).expand(2, 1, 16)
    expected = network.norm(network.blocks(torch.cat([first, patches], 1)))[:, 0]
    torch.testing.assert_close(found, expected)


def test_cached_weights_give_the_networks_own_features_of_images_as_pillow_resizes_them(
    monkeypatch,
):
    network = timm.create_model("resnet18").eval()
    cache(monkeypatch, "resnet18", network)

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
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_, **__: url)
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
    with pytest.raises(RevgenError, match="no file absent"):
        features.load("absent.pth", (3, 8, 8), CPU)


def test_inception_is_downloaded_once_and_kept_only_with_the_right_hash(monkeypatch):
    served = {"/weights": b"changed"}
    monkeypatch.setattr(features, "INCEPTION_SHA256", hashlib.sha256(b"published").hexdigest())
    monkeypatch.setattr(features, "_inception", lambda path, _: path.read_bytes())
    with serving(monkeypatch, served) as (url, requests):
        monkeypatch.setattr(features, "INCEPTION_URL", f"{url}/weights")
        with pytest.raises(UnavailableError, match="wrong SHA-256"):
            features.load("inception", (3, 8, 8), CPU)
        assert not list(Path("torch").rglob("*.pth*"))
        served["/weights"] = b"published"
        assert [features.load("inception", (3, 8, 8), CPU) for _ in "12"] == [b"published"] * 2
    assert len(requests) == 2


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
