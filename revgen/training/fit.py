"""The one loop of all runs: start or continue, train, and say how it ended."""

import contextlib
import copy
import math
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from revgen.data import leakage
from revgen.errors import RevgenError, check_integer, check_number
from revgen.images.architecture import check_architecture
from revgen.images.autoencoder import Autoencoder
from revgen.images.model import ImageModel
from revgen.loading import build, load, restore
from revgen.networks.interface import NetworkFactory
from revgen.networks.sizes import size_for
from revgen.training import checkpoint, messages, process, ranks
from revgen.training.batches import own_rows
from revgen.training.best import chosen_weights, final_loss, last_weights
from revgen.training.checkpoint import Checkpoint
from revgen.training.datamodule import ImageDataModule
from revgen.training.folder import Run, init_key
from revgen.training.loggers import check_logger, dashboards, log_hparams
from revgen.training.module import ReversalModule, check_optimizer
from revgen.training.monitor import check_copies
from revgen.training.paths import PathDataModule
from revgen.training.settings import group, limits
from revgen.training.snapshots import Snapshots
from revgen.training.trainer import DEFAULT_MINUTES, make_trainer

DataModule = ImageDataModule | PathDataModule


class Result(NamedTuple):
    """A finished run's model, and its held-out loss (the training loss, if nothing is held out)."""

    model: Any
    loss: float


def fit(
    run: Run, data: DataModule, objects: dict[str, Any], network: NetworkFactory | None = None
) -> Result:
    """Train on `data` to the run's limit.

    `objects` are as in `make_trainer`, and `network` builds a user's own network.
    """
    settings = run.settings
    check_integer("seed", settings["seed"], 0, 2**63 - 1)
    check_integer("previews", settings["previews"], 0)
    check_number("save_minutes", settings["save_minutes"], 1e-6, 10**6)
    check_optimizer(**group(settings, "optimizer"))
    check_architecture(**group(settings, "model"))
    check_logger(group(settings, "logger"))

    with process.borrowed(), messages.explained(run), contextlib.ExitStack() as stack:
        trainer, snapshots = make_trainer(run, objects, small=isinstance(data, PathDataModule))
        if ranks.is_first() and run.record.data is not None:
            stack.enter_context(run.locked())
        state = _last_checkpoint(run)
        if state and state["finished"] == limits(settings):
            print("The run is finished. To extend it, raise minutes or trainer.max_steps.")
            if ranks.is_first():
                checkpoint.export(run.folder, state, only_damaged=run.record.finished)
        else:
            data.trainer = trainer
            if state:
                model = restore(state["model"], last_weights(state), None, network)
            elif settings["init"] is None:
                model = _new_model(run, data, network, trainer, snapshots)
            else:
                model = _adapted_model(run, data, network)
            if state and isinstance(data, ImageDataModule) and isinstance(model, ImageModel):
                data.follow(model, run.folder)
            if network is not None:
                _check_own_network(model, network)
            _check_continues(run, data, state, trainer, snapshots)
            _begin(run, data, state, trainer, stack)
            state = _train(run, data, model, state is not None, trainer, snapshots)
        if ranks.is_first() and not run.record.finished:
            log_hparams(run, state["global_step"], final_loss(state))
            run.record.finished = True
            run.save()
        result = _result(state, network, trainer.strategy.root_device)
        if ranks.is_first() and isinstance(data, ImageDataModule) and data.trainer is trainer:
            batch = settings["data.batch_size"] * trainer.accumulate_grad_batches
            check_copies(data, result.model, state["global_step"] * batch)
        messages.report(run, state)
    return result


def _last_checkpoint(run: Run) -> Checkpoint | None:
    state = checkpoint.read(run.folder)
    if state is None and (run.folder / "model").exists():
        raise RevgenError(
            f"{run.folder} has a model but no {checkpoint.LAST} to continue from. Start a new run "
            f"from the model, with {init_key(run.folder)}"
        )
    return state


def _new_model(
    run: Run,
    data: DataModule,
    network: NetworkFactory | None,
    trainer: Trainer,
    snapshots: Snapshots,
) -> Any:
    options = group(run.settings, "model")
    if isinstance(data, PathDataModule):
        return data.new_model(**options)
    if options.get("network") is not None and network is None:
        raise RevgenError("The run was started with model.network, which is code. Give it again.")
    if (autoencoder := options.pop("autoencoder", None)) is not None:
        data.use(Autoencoder.find(autoencoder))
    seconds = snapshots.clock.time_remaining()
    data.suit(
        trainer.strategy.root_device.type, DEFAULT_MINUTES if seconds is None else seconds / 60
    )
    if network is None and options.get("size") is None:
        options["size"] = "tiny" if options["widths"] else _size(data, trainer, seconds)
        run.settings["model.size"] = options["size"]
    options["repair"] = run.settings["model.repair"] = options.get("repair") or 0.0
    return data.new_model(**options | {"network": network})


def _size(data: ImageDataModule, trainer: Trainer, seconds: float | None) -> str:
    """The size of network that suits the run's limits, its devices and its images."""
    shape, counts = data.examples[0].shape, [math.inf]
    if trainer.max_steps > 0:
        batch = data.choices()["data.batch_size"] * trainer.accumulate_grad_batches
        counts.append(trainer.max_steps * batch)
    if (trainer.max_epochs or 0) > 0:
        counts.append((trainer.max_epochs or 0) * shape[0])
    minutes = math.inf if seconds is None else trainer.world_size * seconds / 60
    return size_for(shape, trainer.strategy.root_device.type, minutes, min(counts))


def _adapted_model(run: Run, data: DataModule, network: NetworkFactory | None) -> ImageModel:
    model = load(run.settings["init"], "cpu", network)
    if not isinstance(data, ImageDataModule) or not isinstance(model, ImageModel):
        raise RevgenError("init fine-tunes an image model on images. Leave it out for a system.")
    model.set_dropout(run.settings.get("model.dropout", 0))
    if (repair := run.settings.get("model.repair")) is not None:
        model.set_repair(repair)
    run.settings["model.repair"] = model.repair
    if (autoencoder := run.settings.get("model.autoencoder")) is not None:
        data.use(Autoencoder.find(autoencoder))
    described = model.describe() | model.architecture["network"]
    for name in group(run.settings, "model").keys() - {
        "dropout",
        "network",
        "repair",
        "autoencoder",
    }:
        key, own = f"model.{name}", described.get(name)
        if run.given.get(key, own) != own:
            raise RevgenError(
                f"The model of init has {f'no {key}' if own is None else f'{key}={own}'}. Leave "
                "that key out, and any preset that sets it."
            )
        run.settings[key] = own
    adapted = data.adapt(model)
    kept = len({*model.classes} & {*adapted.classes})
    classes = f", and keeping {kept} of its {len(model.classes)} classes" if model.classes else ""
    print(f"Fine-tuning {run.settings['init']}{classes}.")
    return adapted


def _check_own_network(model: ImageModel, network: NetworkFactory) -> None:
    """Meet a mistake in a user's network before the run's folder is written."""
    trial = copy.deepcopy(model).eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        x_0, given = torch.zeros(2, *model.spec.shape), model.given_space
        inputs = None if given is None else given.images(torch.zeros(2, *given.shape))
        trial.loss(model.on_latents().space.images(x_0), torch.Generator(), None, inputs)
    try:
        build(model.describe(), network).load_state_dict(model.state_dict())
    except RuntimeError as error:
        raise RevgenError(
            "The network's weights depend on the number of classes, so the fine-tuned model could "
            "not be loaded. Keep the classes, or embed them with revgen.ClassEmbedding."
        ) from error


def _check_continues(
    run: Run, data: DataModule, state: Checkpoint | None, trainer: Trainer, snapshots: Snapshots
) -> None:
    if run.record.data not in (None, data.fingerprint):
        raise RevgenError(
            f"The data are not those that {run.folder} was trained on. Put them back, or fine-tune "
            f"on the new data in a new run, with {init_key(run.folder)}"
        )
    if state is None:
        return
    if not snapshots.checkpoints:
        raise RevgenError(
            "A resumed run must keep its checkpoint up to date. Leave out "
            "trainer.enable_checkpointing."
        )
    step, seconds = state["global_step"], state["seconds"]
    allowed = snapshots.clock.time_remaining()  # All of the limit: the clock is not restored yet.
    if (
        0 < trainer.max_steps <= step
        or 0 < (trainer.max_epochs or 0) <= state["epoch"]
        or (state["finished"] and allowed is not None and allowed <= seconds)
    ):
        raise RevgenError(
            f"The run has had {step} steps in {seconds / 60:.3g} minutes, and its limit counts "
            "from the start. Give a higher one."
        )


def _begin(
    run: Run,
    data: DataModule,
    state: Checkpoint | None,
    trainer: Trainer,
    stack: contextlib.ExitStack,
) -> None:
    """Settle what follows from the data. The first rank then takes the folder and dashboards."""
    digests = {}
    if isinstance(data, ImageDataModule):
        digests = data.after(
            leakage.read_digests(run.folder if run.record.data else run.settings["init"])
        )
    run.settings |= data.choices()
    own_rows(trainer, run.settings["data.batch_size"])  # Refuse before anything is written.
    if not ranks.is_first():
        return
    if run.record.data is None:
        stack.enter_context(run.locked())
    if step := state["global_step"] if state else 0:
        print(f"Resuming at step {step}.")
    if state and state["finished"]:
        print(f"The model so far is kept in {checkpoint.keep_model(run.folder, state)}")
    messages.announce(run, data.summary(), trainer)
    run.record.data, run.record.finished = data.fingerprint, False
    run.save()
    for name, each in digests.items():
        leakage.write_digests(run.folder, name, each)
    trainer.loggers = [*trainer.loggers, *stack.enter_context(dashboards(run, step))]


def _train(
    run: Run, data: DataModule, model: Any, resumes: bool, trainer: Trainer, snapshots: Snapshots
) -> Checkpoint:
    module = ReversalModule(model, seed=run.settings["seed"], **group(run.settings, "optimizer"))
    path = (run.folder / checkpoint.LAST).absolute() if resumes else None
    try:
        trainer.fit(module, data, ckpt_path=path, weights_only=True)
    except MisconfigurationException as error:
        raise RevgenError(
            f"Lightning refused the trainer's arguments: {error} To take a key back, resume with "
            "trainer.KEY=null."
        ) from error
    except SystemExit:
        if not ranks.is_first():
            raise SystemExit from None  # Launchers answer a failure by killing the first rank too.
        print(f"Stopped at step {trainer.global_step}.")
        if snapshots.state:
            messages.report(run, snapshots.state)
        if snapshots.checkpoints and run.kept:
            print(f"Resume:    {run.resume_command()}")
        raise
    if not (snapshots.state and snapshots.state["finished"] == limits(run.settings)):
        raise RevgenError("The trainer's limits allowed no update. Raise them.")
    return snapshots.state


def _result(state: Checkpoint, network: NetworkFactory | None, device: torch.device) -> Result:
    model = restore(state["model"], chosen_weights(state), state.get("alias"), network)
    return Result(model.to(device), final_loss(state))
