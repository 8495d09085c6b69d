"""A run on Weights & Biases, which is sent no more than its dashboard shows."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from revgen.errors import RevgenError
from revgen.storage.output import command_line
from revgen.training.folder import Run
from revgen.training.settings import PATHS, nest

WANDB_KEYS = ("project", "entity", "name", "tags", "group")
START_SECONDS = 30


@contextlib.contextmanager
def wandb_run(run: Run) -> Iterator[Any]:
    """A Weights & Biases run that never prompts: without a key it records offline."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # A whole path would show the user's name.
    names = {key: Path(run.settings[key]).name for key in PATHS if run.settings.get(key)}
    folder, config = run.folder.absolute(), nest(run.settings | names)
    options = {key: config["logger"].get(key) for key in WANDB_KEYS}
    options["project"] = options["project"] or os.environ.get("WANDB_PROJECT", "revgen")
    options |= {"id": run.record.id, "resume": "allow", "allow_val_change": True}
    if (tags := options["tags"]) is not None:
        options["tags"] = [str(tag) for tag in (tags if isinstance(tags, list | tuple) else [tags])]
    private = wandb.Settings(
        console="off",
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
        x_save_requirements=False,
        init_timeout=START_SECONDS,
    )
    start = functools.partial(
        wandb.init, dir=folder, config=config, settings=private, reinit="create_new", **options
    )
    try:
        remote, online = None, wandb.setup().settings.mode in ("online", "shared")
        trouble = "No Weights & Biases key was found"
        try:
            if not online or wandb.login(prompt=False, verify=False):
                remote = start()
        except (wandb.errors.CommError, TimeoutError) as error:
            trouble = f"Weights & Biases could not be reached ({error})"
        if remote is None:
            remote = start(mode="offline")
            sync = command_line("wandb", "sync", str(Path(remote.dir).parent))
            print(
                f"{trouble}, so the run is recorded offline. Upload it with `wandb login`, "
                f"then: {sync}"
            )
        elif online:
            print(f"Dashboard: {remote.url}")
    except (wandb.Error, ValueError) as error:
        raise RevgenError(
            f"Weights & Biases did not start: {error} Set WANDB_MODE=offline to record locally."
        ) from error
    status = 1
    try:
        remote.define_metric("*", step_metric="trainer/global_step")
        yield remote
        status = 0
    except SystemExit:  # The run was stopped, and can be resumed.
        status = 0
        raise
    finally:
        remote.finish(status)  # wandb's own `with` would print a traceback.
