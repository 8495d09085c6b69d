"""Runs a command under Hydra, and turns Hydra's errors into short messages."""

import gc
import logging
import math
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from revgen import schema
from revgen.cli.config_files import use_config_reader
from revgen.cli.overrides import for_hydra
from revgen.cli.sweep import Sweep
from revgen.data.named import NAMES
from revgen.errors import RevgenError, check_keys, is_disk_full, is_out_of_memory
from revgen.settings import MlpSettings
from revgen.storage.runs import TEXT_KEYS

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def launch(name: str, command: ModuleType, arguments: list[str]) -> None:
    """Compose the command's settings from the arguments, and run it once for each job."""
    errors: list[Exception | None] = []  # One entry for each job that has started.
    sweep, original_argv = Sweep(name, command.Settings.PARENT), sys.argv

    def job(config: DictConfig) -> Any:
        errors.append(None)
        sys.argv = original_argv  # Lightning starts the other devices' processes from it.
        logging.root.setLevel(logging.WARNING)  # Hydra turns on every library's INFO messages.
        for handler in logging.root.handlers:
            handler.setFormatter(None)  # Hydra would prefix revgen's warnings with its own name.
        row = None
        try:
            if not is_sweep():
                return _run(command, config)
            if sweep.jobs:
                gc.collect()  # Free the previous job's models.
            row = sweep.add(config)
            row.score = _run(command, config, out=row.folder)
            return row.score
        except (RevgenError, OSError) as error:
            if row is None:
                errors[-1] = error  # If it were raised here, Hydra would print a line above it.
            else:
                row.failure = str(error)
            return math.inf

    # Hydra gets the defaults without the types. OmegaConf has no `int | list[int]`, and it would
    # convert a value such as flip=2 in silence. `schema.build` checks the composed config instead.
    ConfigStore.instance().store("settings", schema.defaults_of(command.Settings))
    ConfigStore.instance().store("mlp", schema.defaults_of(MlpSettings), group="model")
    OmegaConf.register_new_resolver("sweep_folder", sweep.place, replace=True)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Have Hydra raise its errors, not print them.
    text_keys = TEXT_KEYS | schema.text_keys(command.Settings)
    primary = name if (CONFIGS / f"{name}.yaml").exists() else "command"
    sys.argv = [f"revgen {name}", *for_hydra(arguments, text_keys)]
    try:
        with use_config_reader(text_keys):
            hydra.main(str(CONFIGS), primary, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if errors and not isinstance(error, HydraException | OmegaConfBaseException):
            raise
        raise RevgenError(_message(error, command.Settings)) from error
    finally:
        sys.argv = original_argv
        sweep.tidy()
    if errors and errors[0]:
        raise errors[0]
    sweep.report()


def is_sweep() -> bool:
    """Whether the current job runs under -m."""
    return HydraConfig.get().mode == RunMode.MULTIRUN


def typed_keys() -> set[str]:
    """The keys and groups on the current job's command line. `data=` counts as `data.name`."""
    keys = (override.partition("=")[0].lstrip("+") for override in HydraConfig.get().overrides.task)
    return {"data.name" if key == "data" else key for key in keys}


def _run(command: ModuleType, config: DictConfig, **replaced: Any) -> Any:
    """Run one job, and report a lack of memory or disk space without a traceback."""
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True)) | replaced
    for key in ("minutes", "save_minutes"):
        if found := re.fullmatch(r"(\d+):(\d\d)", str(values.get(key))):
            minutes = 60 * int(found[1]) + int(found[2])
            raise RevgenError(
                f"{key}={found[0]} could be hours and minutes, or minutes and seconds. Give "
                f"{key}={minutes} or {key}={minutes / 60:.4g}."
            )
    settings = schema.build(command.Settings, values)
    data = getattr(settings, "data", None)
    if data and data.path and data.name in NAMES and "data.name" not in typed_keys():
        data.name = None  # A path replaces the default data set, or a preset's.
    try:
        return command.run(settings)
    except (MemoryError, RuntimeError, OSError) as error:
        if is_disk_full(error):
            raise RevgenError(
                "The disk is full. Free some space, and run the same command again."
            ) from error
        if not is_out_of_memory(error):
            raise
        keys: list[str] = [key for key in ("batch_size", "n", "steps") if key in values]
        keys = keys or ["data.size"] * ("data" in values)
        cure = f"Lower {' or '.join(keys)}" if keys else "Close other programs"
        other = " On a GPU, device=cpu may have more." if "device" in values else ""
        raise RevgenError(f"There is not enough memory. {cure}.{other}") from error


def _message(error: Exception, settings: type[schema.Settings]) -> str:
    message, folder_cure = str(error).strip(), " For a folder of images, use data.path=."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).partition("/")
        cure = folder_cure if group == "data" else ""
        return f"{group}={option} is not possible. Choose from: {', '.join(error.options)}.{cure}"
    if isinstance(error, OverrideParseException):
        if error.override.startswith("data="):
            return f"{error.override} is not the name of a data set.{folder_cure}"
        return (
            f"Cannot read '{error.override}'. Write key=value, and quote a value with punctuation."
        )
    if found := re.match(r"Could not override '(.+?)'", message):
        known = {*schema.defaults_of(settings), *schema.fields_of(settings)}
        if "trainer" in known:  # Also suggest the group of presets, and the Trainer's usual keys.
            known |= {"experiment", "trainer.max_steps", "trainer.devices", "trainer.precision"}
        check_keys([found[1]], sorted(known))
    return message.split("\n\n")[0]
