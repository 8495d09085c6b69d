"""A command's config from Hydra, with short messages for mistakes."""

import functools
import gc
import logging
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from revgen.cli.config_files import read_as_meant
from revgen.cli.overrides import TEXT_KEYS, for_hydra
from revgen.cli.sweep import Sweep
from revgen.data.named import NAMES
from revgen.errors import RevgenError, check_keys, is_disk_full, is_out_of_memory

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def launch(name: str, run: Callable[[dict[str, Any]], Any], arguments: list[str]) -> None:
    """Call `run` on the config `name` with the command line's overrides, once for each job."""
    jobs: list[Exception | None] = []  # each one's mistake
    sweep = Sweep(name)

    def job(config: DictConfig) -> Any:
        jobs.append(None)
        logging.root.setLevel(logging.WARNING)  # Under Hydra, other libraries narrate every step.
        for handler in logging.root.handlers:
            handler.setFormatter(None)  # Hydra would sign revgen's warnings with its own name.
        row = None
        try:
            if HydraConfig.get().mode != RunMode.MULTIRUN:
                return _explained(run, _checked(config, name))
            if sweep.jobs:
                gc.collect()  # The last job's models.
            row = sweep.add(config)
            row.score = _explained(run, _checked(config, name) | {"out": row.folder})
            return row.score
        except (RevgenError, OSError) as error:
            if row is None:
                jobs[-1] = error  # Hydra would print a line of its own above it.
            else:
                row.failure = str(error)
            return math.inf

    OmegaConf.register_new_resolver("sweep_folder", sweep.place, replace=True)
    argv = [f"revgen {name}", *for_hydra(arguments, name)]
    try:
        with (
            mock.patch.object(sys, "argv", argv),
            mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
            read_as_meant(),
        ):
            hydra.main(str(CONFIGS), name, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if jobs and not isinstance(error, HydraException | OmegaConfBaseException):
            raise
        raise RevgenError(_explain(error, name)) from error
    finally:
        sweep.tidy()
    if jobs and jobs[0]:
        raise jobs[0]
    sweep.report()


def typed_keys() -> set[str]:
    """The keys and groups on this job's command line. `data=` chooses only `data.name`."""
    keys = (override.partition("=")[0].lstrip("+") for override in HydraConfig.get().overrides.task)
    return {"data.name" if key == "data" else key for key in keys}


def _explained(run: Callable[[dict[str, Any]], Any], config: dict[str, Any]) -> Any:
    """Run a job, with a message in place of a lack of memory or of space."""
    try:
        return run(config)
    except (MemoryError, RuntimeError, OSError) as error:
        if is_disk_full(error):
            raise RevgenError(
                "The disk is full. Free some space, and run the same command again."
            ) from error
        if not is_out_of_memory(error):
            raise
        keys: list[str] = [key for key in ("batch_size", "n", "steps") if key in config]
        keys = keys or ["data.size"] * ("data" in config)
        cure = f"Lower {' or '.join(keys)}" if keys else "Close other programs"
        other = " On a GPU, device=cpu may have more." if "device" in config else ""
        raise RevgenError(f"There is not enough memory. {cure}.{other}") from error


def _checked(config: DictConfig, name: str) -> dict[str, Any]:
    """The config as plain values, if the command has all its keys."""
    plain = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    check_keys(plain, known := _known_keys(name))
    for group in {key.partition(".")[0] for key in known if "." in key}:
        if not isinstance(plain[group], dict):
            raise RevgenError(f"{group} is a group of keys. Set one of them, as {group}.KEY=VALUE.")
        if group != "trainer":
            check_keys([f"{group}.{key}" for key in plain[group]], known)
    for key in ("minutes", "save_minutes"):
        if found := re.fullmatch(r"(\d+):(\d\d)", str(plain.get(key))):
            minutes = 60 * int(found[1]) + int(found[2])
            raise RevgenError(
                f"{key}={found[0]} could be hours and minutes, or minutes and seconds. Give "
                f"{key}={minutes} or {key}={minutes / 60:.4g}."
            )
    for key in TEXT_KEYS - {"logger.tags"}:
        if not isinstance(value := OmegaConf.select(config, key), str | None):
            raise RevgenError(f"{key} was read as {value!r}, and not as text. Put it in quotes.")
    data = plain.get("data", {})
    if data.get("path") and data["name"] in NAMES and "data.name" not in typed_keys():
        data["name"] = None  # A path replaces the default set, or a preset's.
    return plain


@functools.cache
def _known_keys(name: str) -> list[str]:
    """Every key that the shipped configs give the command, as `key` and `group.key`."""
    root = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(CONFIGS / f"{name}.yaml")))
    keys = {key for key in root if key not in ("defaults", "hydra")}
    keys |= {f"{key}.{inner}" for key in keys if isinstance(root[key], dict) for inner in root[key]}
    for group in (
        group
        for entry in root["defaults"]
        if isinstance(entry, dict)
        for group in entry
        if "/" not in group
    ):
        keys.add(group)
        for path in (CONFIGS / group).glob("*.yaml") if group != "experiment" else ():
            keys |= {f"{group}.{inner!s}" for inner in OmegaConf.load(path)}
    return sorted(keys)


def _explain(error: Exception, name: str) -> str:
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
        check_keys([found[1]], _known_keys(name))
        if found[1].startswith("logger."):
            return f"{found[1]} belongs to Weights & Biases. Add logger=wandb."
    return message.split("\n\n")[0]
