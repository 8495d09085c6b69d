"""Few-step image generation by exact reverse diffusion.

    model = revgen.train("photos", minutes=5)
    images = model.sample(16, seed=0)

Names are imported on first use, so that sampling never pays for Lightning.
"""

import importlib
from typing import TYPE_CHECKING, Any

from revgen.errors import RevgenError

if TYPE_CHECKING:
    from revgen.learned.model import ImageModel, load
    from revgen.training.datamodule import ImageDataModule
    from revgen.training.module import ReversalModule
    from revgen.training.run import train

__version__ = "0.1.0"
__all__ = ["ImageDataModule", "ImageModel", "ReversalModule", "RevgenError", "load", "train"]

_HOMES = {
    "ImageDataModule": "revgen.training.datamodule",
    "ImageModel": "revgen.learned.model",
    "ReversalModule": "revgen.training.module",
    "load": "revgen.learned.model",
    "train": "revgen.training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'revgen' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
