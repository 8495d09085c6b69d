"""Pretrained networks that turn images into features. Loading their weights runs no code."""

import hashlib
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from revgen.core.devices import arithmetic
from revgen.errors import RevgenError
from revgen.evaluation.display import BYTES, visible
from revgen.images.pixels import gather
from revgen.storage.hub import fetch
from revgen.storage.output import as_path
from revgen.values import Values

HUB = {"resnet18": ("resnet18.a1_in1k", 64), "dinov2": ("vit_small_patch14_dinov2.lvd142m", 112)}
"""timm's name for each network, and the side at which it sees images that are no larger."""
FULL_SIDE = 224
INCEPTION = "weights-inception-2015-12-05-6726825d.pth"
INCEPTION_URL = f"https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/{INCEPTION}"
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
BATCH_PIXELS = 2**19


@dataclass(frozen=True)
class Network:
    """A feature network.

    Attributes:
        forward: From uint8 (N, 3, H, W) on the device to features (N, D).
        side: The side that it resizes images to.
        gives_fid: Whether it is the one network whose Frechet distance is FID.
    """

    name: str
    forward: Callable[[Tensor], Tensor]
    side: int
    device: torch.device
    gives_fid: bool = False

    @torch.inference_mode()
    def features(self, batches: Iterable[Tensor], n: int, values: Values = BYTES) -> Tensor:
        """The features (n, D) of n images as a person would be shown them, on the CPU.

        Bands are shown three at a time as colours, and their features are averaged.
        """

        def of(images: Tensor) -> Tensor:
            x = images.numpy(force=True)
            shown = torch.from_numpy(visible(x, values) if values.alpha else values.to_display(x))
            bands = torch.arange(-(-shown.shape[1] // 3) * 3) % shown.shape[1]
            each = [self.forward(shown[:, three].to(self.device)) for three in bands.split(3)]
            return torch.stack(each).mean(0)

        parts = (part for batch in batches for part in batch.split(BATCH_PIXELS // self.side**2))
        with arithmetic(self.device, "float32"):
            return gather(n, map(of, parts))


def load(features: str, shape: tuple[int, ...], device: torch.device) -> Network:
    """The network that `features` names: a key of HUB, "inception", or Inception's file."""
    if features in HUB:
        side = HUB[features][1]
        return from_hub(features, side if max(shape[1:]) <= side else FULL_SIDE, device)
    if features == "inception":
        return _inception(Path(torch.hub.get_dir(), "checkpoints", INCEPTION), device)
    if Path(features).suffix == ".pth":
        return _inception(as_path(features), device)
    raise RevgenError(
        f"features={features!r} is not possible. Choose from: {', '.join(HUB)}, inception, none, "
        f"or the path of {INCEPTION}."
    )


def from_hub(key: str, side: int, device: torch.device) -> Network:
    """The network that a key of HUB names, for images resized to this side."""
    name = HUB[key][0]
    weights = fetch(f"timm/{name}", "model.safetensors")

    import timm

    options: dict[str, Any] = {"img_size": side} if name.startswith("vit") else {}
    network: Any = timm.create_model(
        name, pretrained=True, pretrained_cfg_overlay={"file": weights}, num_classes=0, **options
    )
    network = network.eval().to(device, memory_format=torch.channels_last)
    mean, std = (
        torch.tensor(network.pretrained_cfg[key], device=device).view(3, 1, 1)
        for key in ("mean", "std")
    )

    def forward(images: Tensor) -> Tensor:
        resized = F.interpolate(images / 255, side, mode="bilinear", antialias=True)
        return network((resized - mean) / std)

    return Network(f"timm/{name}", forward, side, device)


def _inception(path: Path, device: torch.device) -> Network:
    if not path.is_file():
        raise RevgenError(
            f"FID needs the Inception weights, and there is no file {path}. Download "
            f"{INCEPTION_URL} and give its path as features=."
        )
    # torch-fidelity unpickles whatever it is given, so it gets the published bytes or nothing.
    if hashlib.sha256(content := path.read_bytes()).hexdigest() != INCEPTION_SHA256:
        raise RevgenError(f"{path} is not the file that defines FID. Download {INCEPTION_URL}.")

    from torch_fidelity import FeatureExtractorInceptionV3

    network = FeatureExtractorInceptionV3("inception", ["2048"], io.BytesIO(content)).to(device)
    return Network("inception-2015-12-05", lambda x: network(x)[0], 299, device, gives_fid=True)
