"""Starts and ends a Weights & Biases run, which is sent only what its dashboard shows."""

import contextlib
import functools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from revgen.errors import RevgenError
from revgen.storage.output import command_line
from revgen.training.folder import Run

WANDB_KEYS = ("project", "entity", "name", "tags", "group")
START_SECONDS, FINISH_SECONDS, ARTIFACT_SECONDS = 30, 60, 600
"""The timeouts for starting, for finishing, and for finishing with a model to upload."""


@contextlib.contextmanager
def wandb_run(run: Run) -> Iterator[Any]:
    """A Weights & Biases run that never prompts: without a key it records offline."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # `process.borrowed` undoes this.
    import wandb

    with contextlib.ExitStack() as stack:
        if owns_service := "WANDB_SERVICE" not in os.environ:  # Otherwise it is the caller's.
            stack.callback(wandb.teardown)
        remote, status = _start(run, owns_service), 1
        try:
            remote.define_metric("*", step_metric="trainer/global_step")
            yield remote
            status = 0
        except SystemExit:  # The run was stopped, and can be resumed.
            status = 0
            raise
        finally:
            upload = _upload_command(remote)
            try:
                remote.finish(status)  # wandb's own `with` would print a traceback.
            except TimeoutError:
                print(f"Weights & Biases did not take all of the run. Upload it later: {upload}")


def _start(run: Run, owns_service: bool) -> Any:
    import wandb

    folder, config = run.folder.absolute(), run.public_config()
    options = {key: config["logger"][key] for key in WANDB_KEYS}
    options["project"] = options["project"] or os.environ.get("WANDB_PROJECT", "revgen")
    options |= {"id": run.record.id, "resume": "allow", "allow_val_change": True}
    if (tags := options["tags"]) is not None:
        options["tags"] = [str(tag) for tag in (tags if isinstance(tags, list | tuple) else [tags])]
    patience = ARTIFACT_SECONDS if run.settings.logger.artifact else FINISH_SECONDS
    private = wandb.Settings(
        console="off",
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
        x_save_requirements=False,
        init_timeout=START_SECONDS,
        finish_timeout=cast(float, os.environ.get("WANDB_FINISH_TIMEOUT", patience)),
        finish_timeout_raises=True,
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
            if owns_service:  # The failed start holds the id for as long as the service lives.
                wandb.teardown()
            else:
                start = functools.partial(start, id=f"{run.record.id}-{secrets.token_hex(2)}")
        if remote is None:
            remote = start(mode="offline")
            print(
                f"{trouble}, so the run is recorded offline. Upload it with `wandb login`, "
                f"then: {_upload_command(remote)}"
            )
        elif online:
            print(f"Dashboard: {remote.url}")
    except (wandb.Error, ValueError) as error:
        raise RevgenError(
            f"Weights & Biases did not start: {error} Set WANDB_MODE=offline to record locally."
        ) from error
    return remote


def _upload_command(remote: Any) -> str:
    return command_line("wandb", "sync", str(Path(remote.dir).parent))
