"""A command's config from Hydra, with short messages for mistakes."""

import gc
import logging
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
from yaml import YAMLError

from revgen.cli.overrides import TEXT_KEYS, for_hydra
from revgen.data.named import NAMES
from revgen.errors import RevgenError, check_keys

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def launch(name: str, run: Callable[[dict[str, Any]], Any], arguments: list[str]) -> None:
    """Call `run` on the config `name` with the command line's overrides, once for each job."""
    jobs: list[Exception | None] = []  # each one's mistake

    def job(config: DictConfig) -> Any:
        jobs.append(None)
        logging.root.setLevel(logging.WARNING)  # Under Hydra, other libraries narrate every step.
        for handler in logging.root.handlers:
            handler.setFormatter(None)  # Hydra would sign revgen's warnings with its own name.
        if (state := HydraConfig.get()).mode == RunMode.MULTIRUN:
            gc.collect()  # The last job's models.
            plain = _checked(config, name)
            out = plain["out"] and str(Path(plain["out"], str(state.job.num)))
            return run(plain | {"out": out})
        try:
            return run(_checked(config, name))
        except (RevgenError, OSError) as error:
            jobs[-1] = error  # Hydra would print a line of its own above it.

    argv = [f"revgen {name}", *for_hydra(arguments, name)]
    try:
        with (
            mock.patch.object(sys, "argv", argv),
            mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        ):
            hydra.main(str(CONFIGS), name, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        if jobs and not isinstance(error, HydraException | OmegaConfBaseException):
            raise
        raise RevgenError(_explain(error, name)) from error
    if jobs and jobs[0]:
        raise jobs[0]


def typed_keys() -> set[str]:
    """The keys and groups on this job's command line. `data=` chooses only `data.name`."""
    keys = (override.partition("=")[0].lstrip("+") for override in HydraConfig.get().overrides.task)
    return {"data.name" if key == "data" else key for key in keys}


def _checked(config: DictConfig, name: str) -> dict[str, Any]:
    """The config as plain values, if the command has all its keys."""
    plain = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    check_keys(plain, known := _known_keys(name))
    for group in {key.partition(".")[0] for key in known if "." in key}:
        if not isinstance(plain[group], dict):
            raise RevgenError(f"{group} is a group of keys. Set one of them, as {group}.KEY=VALUE.")
        if group != "trainer":
            check_keys([f"{group}.{key}" for key in plain[group]], known)
    for key in TEXT_KEYS:
        if not isinstance(value := OmegaConf.select(config, key), str | None):
            raise RevgenError(f"{key} was read as {value!r}, and not as text. Put it in quotes.")
    data = plain.get("data", {})
    if data.get("path") and data["name"] in NAMES and "data.name" not in typed_keys():
        data["name"] = None  # A path replaces the default set, or a preset's.
    return plain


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
    if isinstance(error, UnicodeDecodeError):
        return "A config file is in another encoding than UTF-8. Save it as UTF-8."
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
