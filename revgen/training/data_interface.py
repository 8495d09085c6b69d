"""What a run asks of its data module, whether the data are images or the paths of a system."""

import abc
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import LightningDataModule
from PIL import Image

from revgen.errors import RevgenError
from revgen.networks.interface import NetworkFactory

Options = dict[str, Any]
"""The settings of one group, such as `model`, without their prefix."""


class Diagnostics(NamedTuple):
    """What the dashboards show of a model, by name. A histogram is a density on (0, 1)."""

    numbers: dict[str, float]
    pictures: dict[str, Image.Image]
    histograms: dict[str, np.ndarray]


class DataModule(LightningDataModule, abc.ABC):
    """A data module that also builds, previews and finishes the model for its kind of data.

    The methods are listed in the order in which a run calls them.

    Attributes:
        has_small_model: Whether the model is too small to gain from a GPU or from bfloat16.
        has_private_pictures: Whether previews show real data, and so must not be uploaded.
        ema_check_size: How many training examples `Watch.wild_ema_loss` scores. 0 turns it off.
    """

    has_small_model = False
    has_private_pictures = False
    ema_check_size = 0

    @abc.abstractmethod
    def untrained(
        self, options: Options, network: NetworkFactory | None, seconds: float | None
    ) -> tuple[Any, Options]:
        """The model for a new run of this time limit, and the options that were chosen for it."""

    def fine_tuned(self, model: Any, options: Options, explicit: Options) -> tuple[Any, Options]:
        """The model of `init`, adapted to these data, and the options that it fixes.

        `explicit` holds those of the `options` that the user chose.
        """
        raise RevgenError("init fine-tunes an image model on images. Leave it out for a system.")

    def resume(self, model: Any, run: Path) -> None:
        """Prepare the data as they were prepared when `run` was started."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A hash of the data, by which a resumed run notices that they have changed."""

    def settle_split(self, earlier_run: Path | str | None) -> dict[str, np.ndarray]:
        """Hold out nothing that `earlier_run` trained on. Returns digests to save, by file name."""
        return {}

    @abc.abstractmethod
    def choices(self) -> Options:
        """The `data.` settings that were inferred or confirmed, without their prefix."""

    @abc.abstractmethod
    def summary(self) -> str:
        """What the run prints about its data when it starts."""

    @abc.abstractmethod
    def preview(self, model: Any) -> Image.Image:
        """A picture that shows how good the model is."""

    def diagnostics(self, model: Any) -> Diagnostics:
        """What the dashboards show beside a preview."""
        return Diagnostics({}, {}, {})

    def finalised(self, model: Any, finished: bool) -> Any:
        """The model to export when the run has finished or is stopped, given a copy of the EMA.

        The result's description and weights replace the EMA's in the checkpoint. So only what
        training never reads may change, such as the defaults for sampling.
        """
        return model

    def check_samples(self, model: Any, examples_seen: int) -> None:
        """Warn about the samples of the finished model, if there is cause to."""
