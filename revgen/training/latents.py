"""The latents of a set of images, encoded once into the cache."""

import dataclasses
import hashlib
from typing import Any, BinaryIO

import numpy as np
import torch

from revgen.data.cache import Cache, check_room
from revgen.data.image_set import ImageSet, Rows
from revgen.evaluation.subsets import chosen, progress
from revgen.images.autoencoder import Autoencoder
from revgen.storage.output import PathLike

IMAGES_AT_A_TIME = 16


def latents_of(
    images: ImageSet,
    autoencoder: Autoencoder,
    mirrored: bool,
    device: torch.device,
    cache: PathLike | None,
) -> Rows:
    """The set's rows, with each image replaced by its latent.

    Flipping a latent does not flip its image, so `mirrored` flips the images before encoding.
    """
    rows = images.rows

    def build(file: BinaryIO, _: Any) -> dict[str, Any]:
        shape: tuple[int, ...] = ()
        for batch in progress(chosen(rows, len(rows), IMAGES_AT_A_TIME), len(rows), "Encoding"):
            latents = autoencoder.encode(batch.flip(-1) if mirrored else batch, device).cpu()
            if not shape:
                check_room(file, shape := (len(rows), *latents.shape[1:]), "float32")
            file.write(latents.numpy().tobytes())
        return {"shape": shape, "dtype": "float32"}

    key = images.fingerprint, hashlib.sha256(rows.digests.tobytes()).hexdigest(), autoencoder.sha256
    pixels = Cache.of(f"latents of {key}", 1, cache).images(mirrored, build).pixels
    places = np.arange(len(rows))
    return dataclasses.replace(rows, pixels=pixels, channels=pixels.array.shape[1], indices=places)
