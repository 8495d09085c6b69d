"""Training from Python, with the settings of `revgen train` as keyword arguments."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from revgen import schema
from revgen.core.chain import Chain
from revgen.data import sources
from revgen.data.named import NAMES
from revgen.errors import RevgenError, check_keys, qualified_name
from revgen.images.model import ImageModel
from revgen.settings import DataSettings, MlpSettings, ModelSettings, TrainSettings
from revgen.storage.runs import flatten, nest
from revgen.systems.forward import VectorSystem
from revgen.systems.mlp import MlpConditioner
from revgen.training.datamodule import ImageDataModule
from revgen.training.fit import fit
from revgen.training.folder import Run, plan
from revgen.training.paths import PathDataModule
from revgen.training.trainer import TRAINER_KEYS

ARGUMENTS = {
    key: "model_size" if key == "model.size" else key.rpartition(".")[2]
    for key in schema.fields_of(TrainSettings)
    if not key.startswith(("data.name", "data.path", "logger.", "trainer"))
}
"""The keyword argument for each key: its name without the group. `size` is that of the images."""


def train(data: Any = None, **settings: Any) -> ImageModel:
    """Train a model, as `revgen train` does, and return it.

    `data` is a path as in `read_images`, the name of a data set, an array or a torch Dataset. By
    default it is the demo images, or the data of the run to resume. `given` may also be an array.

    `logger="wandb"` adds Weights & Biases, as does `logger={"kind": "wandb", "project": ...}`.
    Any argument of Lightning's Trainer, such as `max_steps`, is passed on to it.

    The other settings follow. One that is left out or None takes its default in a new run, and the
    run's own value in a resumed one.
    """
    name = data if isinstance(data, str) and data in NAMES else None
    path = data if name is None and isinstance(data, str | os.PathLike) else None
    if name and settings.get("root") is None and Path(name).is_dir():
        raise RevgenError(
            f"'{data}' names both a data set and a folder here. Write './{data}' for the folder, "
            "and for the data set rename the folder or give it as root=."
        )
    is_path = isinstance(settings.get("given"), str | os.PathLike)
    inputs = None if is_path else settings.pop("given", None)
    defaults = {"data.name": "demo"} if data is None else {}
    run = _plan(settings, defaults, {"data.name": name, "data.path": path})
    images = image_data(run, None if name or path else data, inputs)
    return fit(run, images, settings, settings.get("network")).model


train.__doc__ = f"{train.__doc__}\n{schema.describe(TrainSettings, ARGUMENTS, python=True)}"


def learn_reversal(
    systems: Sequence[VectorSystem], initial: Any, **settings: Any
) -> Chain[MlpConditioner]:
    """Learn the reverse steps of systems from simulated paths. No density is needed.

    Args:
        systems: The forward steps, first to last.
        initial: Samples of x_0 as rows, or its distribution.
        **settings: Those of `train` that are not about images, such as `minutes`, `max_steps`,
            `lr` and `batch_size`. `widths` and `components` are as in `VectorModel`. The run's
            folder is temporary, unless you give `out`.
    """
    with contextlib.ExitStack() as stack:
        is_local = settings.get("logger") in (None, "tensorboard", {"kind": "tensorboard"})
        kept = not is_local or any(settings.get(key) is not None for key in ("out", "resume"))
        if not kept:
            settings |= {"out": stack.enter_context(tempfile.TemporaryDirectory()), "previews": 0}
        run = _plan(settings, flatten({"model": schema.defaults_of(MlpSettings)}), {})
        run.kept = kept
        return fit(run, path_data(run, systems, initial), settings).model.chain(systems)


def image_data(run: Run, images: Any = None, given: Any = None) -> ImageDataModule:
    """The data module of a run. `images` and `given` replace its paths if they are in memory."""
    options = dict(vars(run.settings.data))
    name, path = options.pop("name"), options.pop("path")
    if images is None:
        if path is None and name not in NAMES:
            raise RevgenError(
                f"{run.folder} was trained on data from Python, or on a system. Resume it as it "
                f"was started, with the same data and resume={str(run.folder)!r}."
            )
        images = sources.from_keys(name, path, of_run=run.record.data is not None)
    if given is not None:
        options["given"] = given
    return ImageDataModule(images, seed=run.settings.seed, **options)


def path_data(run: Run, systems: Sequence[VectorSystem], initial: Any) -> PathDataModule:
    """The data module of a run on these systems. Settings that only suit images are refused."""
    for key, field in (schema.fields_of(DataSettings) | schema.fields_of(ModelSettings)).items():
        is_shared = key in ("data.name", *schema.fields_of(MlpSettings))
        if not is_shared and run.explicit.get(key, field.default) != field.default:
            raise RevgenError(f"{key} is for images, and this run is on a system. Leave it out.")
    batch_size, seed = run.settings.data.batch_size, run.settings.seed
    return PathDataModule(systems, initial, batch_size=batch_size, seed=seed)


def _plan(arguments: dict[str, Any], defaults: dict[str, Any], source: dict[str, Any]) -> Run:
    """The run for a user's keyword arguments. `defaults` and the data's `source` are by key."""
    check_keys(arguments, (*TRAINER_KEYS, *ARGUMENTS.values()))
    logger = arguments.get("logger")
    groups = {
        "trainer": {k: x for k, x in arguments.items() if k in TRAINER_KEYS and k != "logger"},
        "logger": logger if isinstance(logger, dict) else {"kind": logger},
    }
    values = {key: arguments.get(name) for key, name in ARGUMENTS.items()} | flatten(groups)
    explicit = {key: _plain(value) for key, value in (values | source).items() if value is not None}
    return plan(schema.build(TrainSettings, nest(defaults | explicit)), explicit)


def _plain(value: Any) -> Any:
    """The value as YAML and JSON can hold it.

    Of an object, only its name is kept, and of a partial function also its simple keywords.
    """
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's numbers, some of which are instances of Python's
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return {"seconds": value.total_seconds()}
    keywords = value.keywords if isinstance(value, functools.partial) else {}
    simple = {key: _plain(x) for key, x in keywords.items() if isinstance(x, str | int | float)}
    return {"_target_": qualified_name(value), **simple}
