"""The end of a run on images: calibrate the model, tune its defaults, and look for copies."""

import logging

from revgen.data.image_set import Rows
from revgen.data.prepared import evenly_spaced
from revgen.evaluation import memorisation
from revgen.images import tuning
from revgen.images.model import ImageModel
from revgen.training.monitor import checked_count, few_of

SEARCHED_SAMPLES = 32


def calibrate(model: ImageModel, train: Rows) -> None:
    """Fit the variance of the last reverse step to some training images, in place."""
    some = few_of(train, 2)
    fitted = model.on_latents().calibrated(some[:], given=some.inputs())
    model.last_step_scales.copy_(fitted.last_step_scales)


def tune(model: ImageModel, train: Rows, val: Rows, examples_seen: int) -> None:
    """Choose the default guidance and temperature, on held-out images if there are enough.

    The search is left out where it would take a tenth of the run, for a model of pairs, which stays
    unguided, and for a model of format 1.
    """
    count, is_guided = tuning.sample_count(model), model.guide is not None and train.given is None
    if is_guided and examples_seen >= 20 * tuning.TRIALS * count:
        real = val if len(val) >= count else train
        real = real.where(evenly_spaced(len(real), 4 * count))
        model.defaults = tuning.best_defaults(model.on_latents(), real[:])


def check_copies(model: ImageModel, train: Rows, val: Rows, examples_seen: int) -> None:
    """Warn of copies. To bound the cost, no more images are searched than the run has seen."""
    if train.given is not None and len(val) == 0:
        return  # Given the training inputs, the training images are the right answers.
    unseen = few_of(val) if len(val) else val
    samples = model.sample(min(SEARCHED_SAMPLES, checked_count(model.shape)), given=unseen.inputs())
    searched = train.where(evenly_spaced(len(train), examples_seen))
    found, _ = memorisation.copies(samples, unseen[:SEARCHED_SAMPLES], searched, model)
    if warning := memorisation.warning(found):
        logging.getLogger(__name__).warning(warning)
