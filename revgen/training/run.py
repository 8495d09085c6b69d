"""Training from Python, with the settings of `revgen train` as arguments."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from revgen.core.chain import Chain
from revgen.data import sources
from revgen.data.named import NAMES
from revgen.data.spec import Size
from revgen.errors import RevgenError, check_keys
from revgen.images.architecture import COMPONENTS
from revgen.images.model import ImageModel
from revgen.networks.interface import NetworkFactory
from revgen.storage.output import PathLike
from revgen.systems import mlp
from revgen.systems.forward import VectorSystem
from revgen.training import fit as fitting
from revgen.training.datamodule import ImageDataModule
from revgen.training.folder import Run, plan
from revgen.training.module import LEARNING_RATE
from revgen.training.paths import PathDataModule
from revgen.training.settings import Settings, flatten, group
from revgen.training.snapshots import PREVIEWS, SAVE_MINUTES
from revgen.training.trainer import TRAINER_KEYS

DEFAULTS: Settings = {
    **dict.fromkeys(("data.name", "data.path", "data.batch_size")),
    **dict.fromkeys(("minutes", "out", "resume", "init")),
    "optimizer.lr": LEARNING_RATE,
    "optimizer.weight_decay": 0.0,
    "optimizer.replay": True,
    "optimizer.compile_blocks": None,
    "logger.kind": "tensorboard",
    "seed": 0,
    "save_minutes": SAVE_MINUTES,
    "previews": PREVIEWS,
}
"""What an argument that is None means in a new run. In a resumed one it keeps the run's value."""
IMAGE_DEFAULTS = DEFAULTS | {
    **dict.fromkeys(("data.root", "data.cache", "data.size", "data.channels")),
    **dict.fromkeys(("data.given", "data.fit", "data.split", "data.crop")),
    **dict.fromkeys(("model.size", "model.widths", "model.network")),
    **dict.fromkeys(("model.repair", "model.autoencoder")),
    "data.labels": True,
    "data.flip": False,
    "model.components": COMPONENTS,
    "model.autoregressive": True,
    "model.objective": "samples",
    "model.dropout": 0.0,
}
VECTOR_DEFAULTS = DEFAULTS | {"model.widths": list(mlp.WIDTHS), "model.components": mlp.COMPONENTS}


def train(
    data: Any = None,
    *,
    minutes: float | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    init: PathLike | None = None,
    given: Any = None,
    root: PathLike | None = None,
    cache: PathLike | None = None,
    size: Size = None,
    channels: int | None = None,
    fit: str | None = None,
    split: str | None = None,
    crop: Size = None,
    labels: bool | None = None,
    flip: bool | None = None,
    batch_size: int | None = None,
    model_size: str | None = None,
    widths: Sequence[int] | None = None,
    components: int | None = None,
    autoregressive: bool | None = None,
    objective: str | None = None,
    dropout: float | None = None,
    repair: float | None = None,
    autoencoder: PathLike | None = None,
    network: NetworkFactory | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    replay: bool | None = None,
    compile_blocks: bool | None = None,
    logger: str | dict[str, Any] | None = None,
    save_minutes: float | None = None,
    previews: int | None = None,
    **trainer: Any,
) -> ImageModel:
    """Train a model, as `revgen train` does, and return it.

    Args:
        data: A path as in `read_images`, the name of a data set, an array or a torch Dataset. By
            default the demo images, or those of the run to resume.
        minutes: The time limit, over all resumes. It is 3 unless `max_steps` or `max_epochs` is
            given.
        seed: For the first weights, the order of the images and the noise. By default 0.
        out: A new or empty folder, or that of this same call, unfinished. By default, a new one
            under `runs/`.
        resume: A run to continue or extend. Arguments that are left out take the run's values.
        init: A model, or its run, to fine-tune.
        given, root, cache, size, channels, fit, split, crop, labels, flip, batch_size, autoencoder:
            As in `ImageDataModule`.
        model_size: "tiny", "small", "base", "medium" or "large". By default it follows the
            limits, the devices and the data.
        widths, components, autoregressive, objective, dropout, repair, network: As in
            `ImageModel.for_images`.
        lr: The peak learning rate, by default 0.006.
        weight_decay, replay, compile_blocks: As in `ReversalModule`.
        logger: "wandb" adds Weights & Biases, as does {"kind": "wandb", "project": ...}.
        save_minutes: The longest time between checkpoints, by default 1.
        previews: Grids of samples to draw, by default 5, beside one every ten minutes. 0 is none.
        **trainer: Any argument of Lightning's Trainer, such as `max_steps`.
    """
    arguments = dict(locals())
    name = data if isinstance(data, str) and data in NAMES else None
    path = data if name is None and isinstance(data, str | os.PathLike) else None
    if name and root is None and Path(name).is_dir():
        raise RevgenError(
            f"'{data}' names both a data set and a folder here. Write './{data}' for the folder, "
            "and for the data set rename the folder or give it as root=."
        )
    defaults = IMAGE_DEFAULTS | {"data.name": "demo" if data is None else None}
    inputs = given if isinstance(given, str | os.PathLike) else None
    run = _plan(defaults, arguments | {"name": name, "path": path, "given": inputs})
    images = image_data(run, None if name or path else data, None if inputs else given)
    return fitting.fit(run, images, trainer, network).model


def learn_reversal(
    systems: Sequence[VectorSystem],
    initial: Any,
    *,
    minutes: float | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    batch_size: int | None = None,
    widths: Sequence[int] | None = None,
    components: int | None = None,
    lr: float | None = None,
    logger: str | dict[str, Any] | None = None,
    save_minutes: float | None = None,
    previews: int | None = None,
    **trainer: Any,
) -> Chain[mlp.MlpConditioner]:
    """Learn the reverse steps of systems from simulated paths. No density is needed.

    Args:
        systems: The forward steps, first to last.
        initial: Samples of x_0 as rows, or its law.
        out: A folder that keeps the run. By default nothing is kept.
        batch_size: As in `PathDataModule`.
        widths, components: As in `VectorModel`. The other arguments are those of `train`.
    """
    arguments = dict(locals())
    with contextlib.ExitStack() as stack:
        local = logger in (None, "tensorboard", {"kind": "tensorboard"})
        if not (kept := out is not None or resume is not None or not local):
            arguments |= {"out": stack.enter_context(tempfile.TemporaryDirectory()), "previews": 0}
        run = _plan(VECTOR_DEFAULTS, arguments)
        run.kept = kept
        return fitting.fit(run, path_data(run, systems, initial), trainer).model.chain(systems)


def image_data(run: Run, images: Any = None, given: Any = None) -> ImageDataModule:
    """The data module that a run's settings describe, on `images` and `given` if in memory."""
    source = group(run.settings, "data")
    name, path = source.pop("name"), source.pop("path")
    if images is None:
        if path is None and name not in NAMES:
            raise RevgenError(
                f"{run.folder} was trained on data from Python, or on a system. Resume it as it "
                f"was started, with the same data and resume={str(run.folder)!r}."
            )
        images = sources.from_keys(name, path, of_run=run.record.data is not None)
    source["given"] = source.get("given") if given is None else given
    return ImageDataModule(images, seed=run.settings["seed"], **source)


def path_data(run: Run, systems: Sequence[VectorSystem], initial: Any) -> PathDataModule:
    """The data module that a run's settings describe, for these systems."""
    batch_size, seed = run.settings["data.batch_size"], run.settings["seed"]
    return PathDataModule(systems, initial, batch_size=batch_size, seed=seed)


def _plan(defaults: Settings, arguments: dict[str, Any]) -> Run:
    """The run for arguments that are named as the settings are, without their groups."""
    names = [name for name in arguments if name not in ("name", "path", "trainer")]
    check_keys(trainer := arguments["trainer"], (*TRAINER_KEYS, *names))
    logger = arguments["logger"]
    chosen = {key: arguments.get(key.rpartition(".")[2]) for key in defaults}
    if "model.size" in defaults:  # `size` is that of the images.
        chosen["model.size"] = arguments["model_size"]
    chosen |= {
        "trainer": trainer,
        "logger": logger if isinstance(logger, dict) else {"kind": logger},
    }
    given = {key: value for key, value in flatten(chosen).items() if value is not None}
    return plan(defaults | given, given)
