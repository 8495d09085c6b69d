"""Images that are already in Python: an array, a list or a torch Dataset."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from revgen.data.images import ImageSet, Size, choose_size, hold_out, prepare
from revgen.errors import RevgenError


def read_arrays(images: Any, size: Size) -> ImageSet:
    """Bring the images to one size and hold some out."""
    pixels = resize(images, size)
    held = hold_out(pixels)
    return ImageSet(pixels[~held], pixels[held])


def resize(images: Any, size: Size) -> np.ndarray:
    """uint8 (N, C, H, W), from anything with a length whose items are images or start with one."""
    if not (hasattr(images, "__len__") and hasattr(images, "__getitem__")) or len(images) == 0:
        raise RevgenError(
            f"There are no images in this {type(images).__name__}. Give a folder, an array or a "
            "Dataset with a length."
        )
    indices = range(len(images))
    target = choose_size(size, (_picture(images[i]).size[::-1] for i in indices))
    is_bytes = isinstance(images, np.ndarray) and images.dtype == np.uint8
    if is_bytes and images.shape[1:] in ((1, *target), (3, *target)):
        return images
    return np.stack([prepare(_picture(images[i]), target) for i in indices])


def _picture(item: Any) -> Image.Image:
    if isinstance(item, tuple | list):
        item = item[0]
    if isinstance(item, Image.Image):
        return item
    x = item.numpy(force=True) if isinstance(item, torch.Tensor) else np.asarray(item)
    if x.ndim == 3 and x.shape[0] in (1, 3, 4) and (x.shape[0] != 4 or x.shape[2] not in (1, 3)):
        x = x.transpose(1, 2, 0)
    if x.ndim not in (2, 3) or x.shape[2:] not in ((), (1,), (3,), (4,)) or x.size == 0:
        raise RevgenError(f"An image has the shape {x.shape}. Give (C, H, W), (H, W, C) or (H, W).")
    if x.dtype.kind == "f" and x.min() > -1e-3 and x.max() < 1 + 1e-3:
        x = (x * 255).round().astype(np.uint8)
    if x.dtype != np.uint8:
        raise RevgenError(
            f"An image is {x.dtype}, from {x.min()} to {x.max()}. Give uint8, or floats from "
            "0 to 1 with no normalisation."
        )
    return Image.fromarray(x[..., 0] if x.shape[2:] == (1,) else x)
