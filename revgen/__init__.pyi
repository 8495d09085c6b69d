# The public names. Type checkers read them here, and so does `__init__.py`.

from revgen.core.chain import Chain as Chain, ReverseStep as ReverseStep
from revgen.core.diffusion import Diffusion as Diffusion
from revgen.core.mixture import Mixture as Mixture
from revgen.core.walk import Conditioner as Conditioner
from revgen.data.sources import read_images as read_images
from revgen.errors import RevgenError as RevgenError
from revgen.images.editing import interpolate as interpolate, vary as vary
from revgen.images.model import ImageModel as ImageModel
from revgen.loading import load as load
from revgen.networks.blocks import ClassEmbedding as ClassEmbedding
from revgen.networks.interface import NetworkSpec as NetworkSpec, Prediction as Prediction
from revgen.networks.ladder import Ladder as Ladder
from revgen.restoration import inpaint as inpaint, translate as translate, upscale as upscale
from revgen.systems.checks import (
    check_affine as check_affine,
    check_characteristic as check_characteristic,
    check_density_ratio as check_density_ratio,
    check_one_curve as check_one_curve,
    check_whiteness as check_whiteness,
)
from revgen.systems.exact.linear import (
    affine_model as affine_model,
    affine_noise as affine_noise,
    compose as compose,
    gaussian_reversal as gaussian_reversal,
    moments_from_score as moments_from_score,
    score_from_moments as score_from_moments,
)
from revgen.systems.exact.marginals import Relabelled as Relabelled
from revgen.systems.exact.reversal import (
    exact_reversal as exact_reversal,
    moment_matched as moment_matched,
)
from revgen.systems.forward import (
    LinearSystem as LinearSystem,
    NonlinearSystem as NonlinearSystem,
)
from revgen.systems.laws import gaussian_mixture as gaussian_mixture
from revgen.systems.mlp import VectorModel as VectorModel
from revgen.systems.simulation import simulate as simulate
from revgen.training.datamodule import ImageDataModule as ImageDataModule
from revgen.training.module import ReversalModule as ReversalModule
from revgen.training.paths import PathDataModule as PathDataModule
from revgen.training.run import learn_reversal as learn_reversal, train as train

__version__: str
