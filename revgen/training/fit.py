"""Carries out a run: start or resume it, train, and report how it ended."""

import contextlib
import copy
import dataclasses
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from revgen.data import leakage
from revgen.errors import RevgenError
from revgen.images.architecture import check_architecture
from revgen.images.model import ImageModel
from revgen.loading import build, load, restore
from revgen.networks.interface import NetworkFactory
from revgen.storage.runs import nest
from revgen.training import checkpoint, messages, process, ranks
from revgen.training.best import chosen_weights, final_loss, last_weights
from revgen.training.checkpoint import Checkpoint
from revgen.training.dashboards import log_hparams
from revgen.training.data_interface import DataModule
from revgen.training.folder import Run, init_key
from revgen.training.loader import own_rows
from revgen.training.module import ReversalModule
from revgen.training.snapshots import Snapshots
from revgen.training.trainer import make_trainer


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
    check_architecture(**vars(settings.model))

    with process.borrowed(), messages.explained(run), contextlib.ExitStack() as stack:
        trainer, snapshots = make_trainer(run, data, objects)
        if ranks.is_first() and run.record.data is not None:
            stack.enter_context(run.locked())
        state = _last_checkpoint(run)
        if state and state["finished"] == settings.limits():
            print("The run is finished. To extend it, raise minutes or trainer.max_steps.")
            if ranks.is_first():
                checkpoint.export(run.folder, state, only_damaged=run.record.finished)
            has_trained = False
        else:
            data.trainer = trainer
            if state:
                model = restore(state["model"], last_weights(state), None, network)
                data.resume(model, run.folder)
            else:
                model = _first_model(run, data, network, snapshots.clock.time_remaining())
            if network is not None:
                _check_own_network(model, network)
            _check_continues(run, data, state, trainer, snapshots)
            _begin(run, data, state, trainer, stack)
            if ranks.is_first():
                opened = snapshots.dashboards.opened(state["global_step"] if state else 0)
                trainer.loggers = [*trainer.loggers, stack.enter_context(opened)]
            state, has_trained = _train(run, data, model, bool(state), trainer, snapshots), True
        if ranks.is_first() and not run.record.finished:
            log_hparams(run, state["global_step"], final_loss(state))
            run.record.finished = True
            run.save()
        model = restore(state["model"], chosen_weights(state), state.get("alias"), network)
        model.to(trainer.strategy.root_device)
        if ranks.is_first() and has_trained:
            batch = run.batch_size * trainer.accumulate_grad_batches
            data.check_samples(model, state["global_step"] * batch)
        messages.report(run, state)
    return Result(model, final_loss(state))


def _last_checkpoint(run: Run) -> Checkpoint | None:
    state = checkpoint.read(run.folder)
    if state is None and (run.folder / "model").exists():
        raise RevgenError(
            f"{run.folder} has a model but no {checkpoint.LAST} to continue from. Start a new run "
            f"from the model, with {init_key(run.folder)}"
        )
    return state


def _first_model(
    run: Run, data: DataModule, network: NetworkFactory | None, seconds: float | None
) -> Any:
    """The model that a new run starts from. Whatever is chosen for it goes into the settings."""
    options, init = dict(vars(run.settings.model)), run.settings.init
    if init is not None:
        old: Any = load(init, "cpu", network)
        model, chosen = data.fine_tuned(old, options, nest(run.explicit)["model"])
        kept = len({*old.classes} & {*model.classes})
        classes = f", and keeping {kept} of its {len(old.classes)} classes" if old.classes else ""
        print(f"Fine-tuning {init}{classes}.")
    elif options.get("network") is not None and network is None:
        raise RevgenError("The run was started with model.network, which is code. Give it again.")
    else:
        model, chosen = data.untrained(options, network, seconds)
    run.settings.model = dataclasses.replace(run.settings.model, **chosen)
    return model


def _check_own_network(model: ImageModel, network: NetworkFactory) -> None:
    """Try a user's network, so that a mistake shows before the run's folder is written."""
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
    """Refuse to resume on other data, without checkpoints, or to a limit that is already met."""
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
    updates, seconds = state["global_step"], state["seconds"]
    allowed = snapshots.clock.time_remaining()  # All of the limit: the clock is not restored yet.
    if (
        0 < trainer.max_steps <= updates
        or 0 < (trainer.max_epochs or 0) <= state["epoch"]
        or (state["finished"] and allowed is not None and allowed <= seconds)
    ):
        raise RevgenError(
            f"The run has had {updates} steps in {seconds / 60:.3g} minutes, and its limit counts "
            "from the start. Give a higher one."
        )


def _begin(
    run: Run,
    data: DataModule,
    state: Checkpoint | None,
    trainer: Trainer,
    stack: contextlib.ExitStack,
) -> None:
    """Complete the settings from the data. The first rank then locks and writes the folder."""
    digests = data.settle_split(run.folder if run.record.data else run.settings.init)
    run.settings.data = dataclasses.replace(run.settings.data, **data.choices())
    own_rows(trainer, run.batch_size)  # Refuse before anything is written.
    if not ranks.is_first():
        return
    if run.record.data is None:
        stack.enter_context(run.locked())
    if state:
        print(f"Resuming at step {state['global_step']}.")
    if state and state["finished"]:
        print(f"The model so far is kept in {checkpoint.keep_model(run.folder, state)}")
    messages.announce(run, data.summary(), trainer)
    run.record.data, run.record.finished = data.fingerprint, False
    run.save()
    for name, each in digests.items():
        leakage.write_digests(run.folder, name, each)


def _train(
    run: Run, data: DataModule, model: Any, resumes: bool, trainer: Trainer, snapshots: Snapshots
) -> Checkpoint:
    module = ReversalModule(model, seed=run.settings.seed, **vars(run.settings.optimizer))
    path = checkpoint.path_of(run.folder) if resumes else None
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
    if not (snapshots.state and snapshots.state["finished"] == run.settings.limits()):
        raise RevgenError("The trainer's limits allowed no update. Raise them.")
    return snapshots.state
