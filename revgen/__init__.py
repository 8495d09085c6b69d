"""Few-step image generation by exact reverse diffusion.

    model = revgen.train("photos", minutes=5)
    images = model.sample(16, seed=0)

Names are imported on first use, so that sampling never pays for Lightning.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

__version__ = "0.2.0.dev0"

_HOME_OF = {
    alias.name: node.module
    for node in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'revgen' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
