"""What several commands share: their common settings, and reading and writing images."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import revgen
from revgen.errors import RevgenError
from revgen.schema import REQUIRED, NameText, PathText, Settings, setting
from revgen.settings import NetworkSettings
from revgen.storage.output import unused_folder, whole_folder, write_json
from revgen.storage.runs import read_record, run_of

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from revgen.images.model import ImageModel


@dataclasses.dataclass
class OutputSettings(Settings):
    PARENT = "samples"
    out: PathText | None = setting(
        None, "A new or empty folder for the results. By default a new one under {cls.PARENT}/."
    )

    def folder(self) -> Path:
        """Where to write. A folder that already holds results is refused."""
        return unused_folder(self.out, self.PARENT)


@dataclasses.dataclass
class SavedModel(NetworkSettings):
    path: Annotated[str, "RUN"] | None = setting(
        None, "A run's folder, a saved model, or hf://OWNER/NAME."
    )


@dataclasses.dataclass
class LoadSettings(OutputSettings):
    device: str | None = setting(None, "cpu or cuda. By default a GPU, if there is one.")
    model: SavedModel = dataclasses.field(default_factory=SavedModel)

    def load_model(self) -> "ImageModel":
        """The image model that `model=` names, on the device."""
        if self.model.path is None:
            raise RevgenError(
                "Which model? Add model=RUN, with the folder that `revgen train` printed."
            )

        from revgen.core.devices import reuse_freed_memory

        model = revgen.load(self.model.path, self.device, network_factory(self.model))
        if not isinstance(model, revgen.ImageModel):
            raise RevgenError(
                f"{self.model.path} reverses systems on vectors, and draws no images. In Python, "
                "use revgen.load(RUN).chain(systems)."
            )
        if model.device.type == "cpu":
            reuse_freed_memory()
        return model


@dataclasses.dataclass
class BatchSettings(LoadSettings):
    batch_size: int | None = setting(
        None, "Images or tiles at a time. By default chosen for the device and the size.", 1
    )


@dataclasses.dataclass
class SeedSettings(Settings):
    seed: int = setting(0, "The seed of the noise.", 0, 2**64 - 1)


@dataclasses.dataclass
class ConditionSettings(SeedSettings):
    label: NameText | None = setting(None, "A class, or a list such as [cat,dog] with one each.")
    given: PathText | None = setting(None, "For a model of pairs, the input of each image.")

    def labels(self, model: "ImageModel") -> Any:
        """The class that `label` names, or the list of classes if it is written [a,b] or a,b."""
        if self.label is None or self.label in model.classes or not {",", "["} & set(self.label):
            return self.label
        return [name.strip() for name in self.label.removeprefix("[").removesuffix("]").split(",")]

    def paired_inputs(self, model: "ImageModel", names: list[str]) -> Any:
        """For a model of pairs, the input that goes with each of these image files."""
        if self.given is None or model.given_space is None:
            return self.given  # The model raises the error if it needs inputs, or takes none.
        from revgen.data.pairs import partners

        inputs, others = read_pictures(self.given, model, given=True)
        if (indices := partners(names, others, len(names), len(others))).min() < 0:
            raise RevgenError(f"{names[indices.argmin()]} has no input in {self.given}. Add one.")
        return inputs[indices]


@dataclasses.dataclass
class ImageSettings(Settings):
    images: PathText = setting(REQUIRED, "An image file or a folder, prepared as in training.")


def network_factory(model: NetworkSettings) -> Any:
    """The function that `model.network._target_` names, with the arguments given beside it.

    This imports code, so the settings must come from the command line or a preset, and never from
    a model's or a run's folder.
    """
    if model.network is None:
        return None
    if "_target_" not in model.network:
        raise RevgenError("Name the function as model.network._target_=MODULE.FUNCTION.")
    return instantiate(model.network, _partial_=True)


def instantiate(config: dict[str, Any], **options: Any) -> Any:
    """Build the objects that the `_target_` keys of a config name."""
    import hydra

    try:
        return hydra.utils.instantiate(config, _convert_="all", **options)
    except hydra.errors.InstantiationException as error:
        problem = str(error).partition(", set env var")[0].split("\nfull_key")[0]
        if "Error locating" in problem:
            cause = error.__cause__.__cause__ if error.__cause__ else None
            problem += f": {cause}. " if cause else ". "
            problem += "For a module in the current folder, start the command with PYTHONPATH=."
        raise RevgenError(problem) from error


def run_id(source: str | None) -> str | None:
    """The id of the run that holds this model. It stays the same when the run trains further."""
    with contextlib.suppress(RevgenError):  # A model is usable even if its run's record is damaged.
        if source is not None and (record := read_record(run_of(source))):
            return record.id
    return None


def read_pictures(
    path: str, model: "ImageModel", given: bool = False
) -> tuple["np.ndarray", list[str]]:
    """The images at a path, prepared as in training, and their names. `given` reads inputs."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:  # Keep no copy of them.
        found = revgen.read_images(
            path, like=model, given=given, split="content", labels=False, cache=cache
        )
        return found.images.copy(), found.files


def write_pictures(
    folder: Path,
    model: "ImageModel",
    images: "Tensor",
    record: dict[str, Any],
    sheet: str = "grid.png",
    columns: int | None = None,
) -> None:
    """Write `images/`, a contact sheet of the first images, and `record` as `samples.json`."""
    from revgen.evaluation.display import grid, grid_capacity, write_image, write_png

    with whole_folder(folder) as scratch:
        for index, image in enumerate(images):
            write_image(scratch / "images" / f"{index:06d}", image, model.values)
        shown = images[: (columns or 1) * grid_capacity(images.shape[1:])]
        write_png(scratch / sheet, grid(shown, columns, model.values))
        write_json(scratch / "samples.json", record)
    print(f"Wrote {len(images):,} images to {folder / 'images'}\nTogether: {folder / sheet}")
