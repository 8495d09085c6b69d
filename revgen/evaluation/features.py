"""Pretrained networks that turn images into feature vectors.

Weights are used only if they have the SHA-256 that is recorded here.
"""

import hashlib
import io
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from revgen.core.devices import arithmetic
from revgen.errors import RevgenError
from revgen.evaluation.display import BYTES, visible
from revgen.images.batches import gather
from revgen.storage import hub
from revgen.storage.output import as_path
from revgen.values import Values


class HubWeights(NamedTuple):
    """One of timm's networks on the Hugging Face hub.

    Attributes:
        name: timm's name for it.
        side: The input size for images that are no larger. Larger images get `FULL_SIDE`.
        revision: The commit of its repository.
        sha256: The hash of its `model.safetensors`.
    """

    name: str
    side: int
    revision: str
    sha256: str


FULL_SIDE = 224
HUB = {
    "resnet18": HubWeights(
        "resnet18.a1_in1k",
        64,
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "dinov2": HubWeights(
        "vit_small_patch14_dinov2.lvd142m",
        112,
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
    "dinov2_large": HubWeights(
        "vit_large_patch14_dinov2.lvd142m",
        FULL_SIDE,
        "4741e1cafbf45415e77074bb0cb42dba76c8684a",
        "0424a5d1b515278cba3c6640ccbeaacc41de59d3a93df0dd5e494285eea2b355",
    ),
}
INCEPTION = "weights-inception-2015-12-05-6726825d.pth"
INCEPTION_URL = f"https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/{INCEPTION}"
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
BATCH_PIXELS = {"cpu": 2**19, "cuda": 2**22}


@dataclass(frozen=True)
class FeatureNetwork:
    """A pretrained network, together with its resizing and normalisation.

    Attributes:
        forward: Maps uint8 images (N, 3, H, W) on the device to features (N, D).
        side: The size that images are resized to.
        sha256: The hash of the weights' file.
        classifier: For Inception, the weights (classes, D) that turn features into logits.
    """

    name: str
    forward: Callable[[Tensor], Tensor]
    side: int
    device: torch.device
    sha256: str = ""
    classifier: Tensor | None = None

    @property
    def gives_fid(self) -> bool:
        """Whether this is Inception, the network that defines FID."""
        return self.classifier is not None

    @torch.inference_mode()
    def features(self, batches: Iterable[Tensor], n: int, values: Values = BYTES) -> Tensor:
        """Return the features (n, D), on the CPU, of batches that hold n images in all.

        Images are first converted to 8 bits, as for display. Those with more than three channels
        go through the network three channels at a time, and the features are averaged.
        """

        def embed(images: Tensor) -> Tensor:
            x = images.numpy(force=True)
            shown = torch.from_numpy(visible(x, values) if values.alpha else values.to_display(x))
            bands = torch.arange(-(-shown.shape[1] // 3) * 3) % shown.shape[1]
            each = [self.forward(shown[:, three].to(self.device)) for three in bands.split(3)]
            return torch.stack(each).mean(0)

        size = BATCH_PIXELS[self.device.type] // self.side**2
        with arithmetic(self.device, "float32"):
            return gather(n, (embed(part) for batch in batches for part in batch.split(size)))


def load(features: str, shape: tuple[int, ...], device: torch.device) -> FeatureNetwork:
    """Load a network for images of this shape: a key of HUB, "inception", or Inception's file."""
    if features in HUB:
        side = HUB[features].side
        return from_hub(features, side if max(shape[1:]) <= side else FULL_SIDE, device)
    if features == "inception":
        if not (path := Path(torch.hub.get_dir(), "checkpoints", INCEPTION)).is_file():
            hub.download(INCEPTION_URL, path, INCEPTION_SHA256)
        return _inception(path, device)
    if Path(features).suffix == ".pth":
        return _inception(as_path(features), device)
    raise RevgenError(
        f"features={features!r} is not possible. Choose from: {', '.join(HUB)}, inception, none, "
        f"or the path of {INCEPTION}."
    )


def from_hub(key: str, side: int, device: torch.device) -> FeatureNetwork:
    """Load the network that a key of HUB names, for images resized to `side`.

    "dinov2_large" follows dgm-eval (Stein et al., 2023), which defines FD-DINOv2: Pillow's bicubic
    resize of the 8-bit image, ImageNet's normalisation, and the class token of ViT-L/14.
    """
    name, _, revision, sha256 = HUB[key]
    path = hub.fetch(f"timm/{name}", "model.safetensors", revision=revision)
    if hub.sha256_of(path) != sha256:
        raise RevgenError(
            f"{path} does not have the SHA-256 of timm/{name}. Delete the file that it links to, "
            "and it will be downloaded again."
        )

    import timm

    options: dict[str, Any] = {"img_size": side} if name.startswith("vit") else {}
    network: Any = timm.create_model(
        name, pretrained=True, pretrained_cfg_overlay={"file": path}, num_classes=0, **options
    )
    if as_in_dgm_eval := key == "dinov2_large":
        network.pos_embed.data = _dinov2_positions(path, network.patch_embed.grid_size[0])
    network = network.eval().to(device, memory_format=torch.channels_last)
    mean, std = (
        torch.tensor(network.pretrained_cfg[key], device=device).view(3, 1, 1)
        for key in ("mean", "std")
    )

    def forward(images: Tensor) -> Tensor:
        if as_in_dgm_eval:
            resized = _pillow_bicubic(images, side) / 255
        else:
            resized = F.interpolate(images / 255, side, mode="bilinear", antialias=True)
        return network((resized - mean) / std)

    return FeatureNetwork(f"timm/{name}", forward, side, device, sha256)


def _dinov2_positions(path: str, patches: int) -> Tensor:
    """The position embedding for a grid of patches x patches, resized as DINOv2's own code does.

    That code adds 0.1 to the grid's size and does not antialias. timm differs in both.
    """
    with safetensors.safe_open(path, "pt") as file:
        saved = file.get_tensor("pos_embed")  # (1, 1 + side^2, D), with the class token first
    side = math.isqrt(saved.shape[1] - 1)
    grid = saved[:, 1:].mT.unflatten(2, (side, side))
    grid = F.interpolate(grid, scale_factor=(patches + 0.1) / side, mode="bicubic")
    return torch.cat([saved[:, :1], grid.flatten(2).mT], 1)


def _pillow_bicubic(images: Tensor, side: int) -> Tensor:
    pictures = map(Image.fromarray, images.permute(0, 2, 3, 1).numpy(force=True))
    resized = np.array([x.resize((side, side), Image.Resampling.BICUBIC) for x in pictures])
    return torch.from_numpy(resized).to(images.device).permute(0, 3, 1, 2)


def _inception(path: Path, device: torch.device) -> FeatureNetwork:
    if not path.is_file():
        raise RevgenError(
            f"There is no file {path}. Download {INCEPTION_URL} and give its path as features=."
        )
    # torch-fidelity unpickles whatever it is given, so it only gets bytes that have been checked.
    if hashlib.sha256(content := path.read_bytes()).hexdigest() != INCEPTION_SHA256:
        raise RevgenError(f"{path} is not the file that defines FID. Download {INCEPTION_URL}.")

    from torch_fidelity import FeatureExtractorInceptionV3

    network = FeatureExtractorInceptionV3("inception", ["2048"], io.BytesIO(content))
    classifier, network = network.fc.weight.clone(), network.to(device)
    return FeatureNetwork(
        "inception-2015-12-05", lambda x: network(x)[0], 299, device, INCEPTION_SHA256, classifier
    )
