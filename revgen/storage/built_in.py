"""The trained models that are installed with revgen. This module does not import torch."""

import os
from pathlib import Path

from revgen.storage.output import PathLike

FOLDER = Path(__file__).resolve().parents[1] / "models"


def names() -> list[str]:
    """The names of the built-in models."""
    return sorted(path.parent.name for path in FOLDER.glob("*/model.json"))


def is_named(model: PathLike) -> bool:
    """Whether `model` means a built-in model. A local file or folder of that name comes first."""
    return os.fspath(model) in names() and not os.path.lexists(model)
