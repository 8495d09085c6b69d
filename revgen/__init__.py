"""Few-step image generation by exact reverse diffusion.

    model = revgen.train("photos", minutes=5)
    images = model.sample(16, seed=0)

Names are imported on first use, so that sampling never pays for Lightning.
"""

import importlib
from typing import TYPE_CHECKING, Any

from revgen.errors import RevgenError

if TYPE_CHECKING:
    from revgen.core.chain import Chain, ReverseStep
    from revgen.core.diffusion import Diffusion
    from revgen.core.mixture import Mixture
    from revgen.core.vectors.laws import gaussian_mixture
    from revgen.core.vectors.paths import simulate
    from revgen.core.vectors.systems import LinearSystem, NonlinearSystem
    from revgen.core.walk import Conditioner
    from revgen.data.sources import read_images
    from revgen.evaluation.checks import (
        check_affine,
        check_characteristic,
        check_density_ratio,
        check_one_curve,
        check_whiteness,
    )
    from revgen.exact.linear import (
        affine_model,
        affine_noise,
        compose,
        gaussian_reversal,
        moments_from_score,
        score_from_moments,
    )
    from revgen.exact.marginals import Relabelled
    from revgen.exact.reversal import exact_reversal, moment_matched
    from revgen.learned.editing import interpolate, vary
    from revgen.learned.loading import load
    from revgen.learned.mlp import VectorModel
    from revgen.learned.model import ImageModel
    from revgen.training.datamodule import ImageDataModule
    from revgen.training.module import ReversalModule
    from revgen.training.paths import PathDataModule
    from revgen.training.run import learn_reversal, train

__version__ = "0.1.0"

_HOMES = {
    "core.chain": "Chain ReverseStep",
    "core.diffusion": "Diffusion",
    "core.vectors.laws": "gaussian_mixture",
    "core.mixture": "Mixture",
    "core.vectors.systems": "LinearSystem NonlinearSystem",
    "core.vectors.paths": "simulate",
    "core.walk": "Conditioner",
    "data.sources": "read_images",
    "evaluation.checks": "check_affine check_characteristic check_density_ratio "
    "check_one_curve check_whiteness",
    "exact.linear": "affine_model affine_noise compose "
    "gaussian_reversal moments_from_score score_from_moments",
    "exact.marginals": "Relabelled",
    "exact.reversal": "exact_reversal moment_matched",
    "learned.editing": "interpolate vary",
    "learned.loading": "load",
    "learned.mlp": "VectorModel",
    "learned.model": "ImageModel",
    "training.datamodule": "ImageDataModule",
    "training.module": "ReversalModule",
    "training.paths": "PathDataModule",
    "training.run": "learn_reversal train",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = ["RevgenError", *_HOME_OF]


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'revgen' has no attribute {name!r}")
    return getattr(importlib.import_module(f"revgen.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
