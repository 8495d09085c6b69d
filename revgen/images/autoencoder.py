"""Wraps a pretrained diffusers `AutoencoderKL`, so that a model can be trained on its latents.

Its weights are not saved with the model. model.json records only their name and hash.
"""

import dataclasses
import functools
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from revgen.core.devices import arithmetic, has_fast_bfloat16
from revgen.errors import RevgenError, import_extra
from revgen.storage.hub import UnavailableError, fetch
from revgen.storage.output import as_path, cache_folder, whole_file

FILES = CONFIG, WEIGHTS = "config.json", "diffusion_pytorch_model.safetensors"
BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**20}


@dataclasses.dataclass(frozen=True)
class Autoencoder:
    """A reference to an autoencoder of 8-bit images. Its weights are loaded on first use.

    Attributes:
        name: Its name on the Hugging Face hub, or the name of its folder.
        sha256: The hash of its config and weights.
        channels: The number of channels in its images.
        factor: Its downsampling factor, the side of an image over the side of its latent.
    """

    name: str
    sha256: str
    channels: int
    factor: int

    @classmethod
    def find(cls, source: str) -> "Autoencoder":
        """Look up an autoencoder in a folder, or at OWNER/NAME[/SUBFOLDER] on the hub.

        A folder's files are copied into revgen's cache, where any model finds them by their hash.
        """
        is_local = (folder := as_path(source)).is_dir()
        if not is_local and (folder.anchor or source.startswith(".") or "/" not in source):
            raise RevgenError(
                f"There is no autoencoder's folder {source}. Give one, or OWNER/NAME."
            )
        folder = folder.resolve() if is_local else _from_hub(source)
        try:
            config, sha256 = json.loads((folder / CONFIG).read_bytes()), _hash(folder)
            if (kind := config["_class_name"]) != "AutoencoderKL":
                raise ValueError(f"its class is {kind}")
            shape = config["in_channels"], 2 ** (len(config["block_out_channels"]) - 1)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RevgenError(
                f"{source} is not a diffusers AutoencoderKL with {WEIGHTS} ({error})."
            ) from error
        for name in FILES if is_local else ():
            if not (_cached(sha256) / name).exists():
                with whole_file(_cached(sha256) / name) as scratch:
                    shutil.copyfile(folder / name, scratch)
        return cls(folder.name if is_local else source, sha256, *shape)

    @torch.no_grad()
    def encode(self, images: Tensor, device: torch.device) -> Tensor:
        """Map uint8 images (N, C, H, W) to the means of their latents, in float32."""
        network, parts = _network(self, device), self._parts(images, 1, device)
        with arithmetic(device, "float32"):
            latents = [network.encode(x.to(device) / 127.5 - 1).latent_dist.mean for x in parts]
        return torch.cat(latents)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Map latents to uint8 images, on the same device."""
        device = latents.device
        network, parts = _network(self, device), self._parts(latents.float(), self.factor, device)
        with arithmetic(device, "bfloat16" if has_fast_bfloat16(device) else "float32"):
            pixels = (127.5 * (network.decode(z).sample.float() + 1) for z in parts)
            return torch.cat([x.round().clamp(0, 255).to(torch.uint8) for x in pixels])

    @staticmethod
    def _parts(x: Tensor, factor: int, device: torch.device) -> tuple[Tensor, ...]:
        return x.split(max(1, BATCH_PIXELS[device.type] // (factor**2 * x.shape[2] * x.shape[3])))


@functools.lru_cache(maxsize=2)
def _network(autoencoder: Autoencoder, device: torch.device) -> Any:
    """Load the autoencoder safely: its class is fixed here, and its weights are never a pickle."""
    name, sha256 = autoencoder.name, autoencoder.sha256
    diffusers = import_extra("diffusers", "autoencoder", f"The autoencoder {name}")
    if not sha256.isalnum():
        raise RevgenError(f"The model's record of its autoencoder, {name}, is damaged.")
    folder = _cached(sha256)
    cure = f"Copy the {CONFIG} and {WEIGHTS} of training to {folder}"
    if not all((folder / file).is_file() for file in FILES):
        if "/" not in name:
            raise UnavailableError(f"The model needs the autoencoder {name}. {cure}")
        folder = _from_hub(name)
    if _hash(folder) != sha256:
        raise RevgenError(f"{name} is not the autoencoder that the model was trained with. {cure}")
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            network = diffusers.AutoencoderKL.from_pretrained(
                folder, use_safetensors=True, local_files_only=True, low_cpu_mem_usage=False
            )
            return network.requires_grad_(False).to(device, memory_format=torch.channels_last)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise RevgenError(f"The autoencoder {name} is damaged ({error}).") from error


def _cached(sha256: str) -> Path:
    return cache_folder() / "autoencoders" / sha256


def _from_hub(name: str) -> Path:
    owner, repository, *inside = name.split("/")
    paths = [fetch(f"{owner}/{repository}", "/".join([*inside, file]), True) for file in FILES]
    return Path(paths[-1]).parent


def _hash(folder: Path) -> str:
    sha256 = hashlib.sha256()
    for name in FILES:
        with (folder / name).open("rb") as file:
            while piece := file.read(2**20):
                sha256.update(piece)
    return sha256.hexdigest()
