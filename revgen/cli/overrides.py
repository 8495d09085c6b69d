"""A command line, rewritten in Hydra's grammar so that it means what was typed."""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

from revgen.errors import RevgenError
from revgen.storage.output import as_path
from revgen.storage.runs import TEXT_SETTINGS

SWEPT_TEXT = {
    *("model.path", "images", "to", "codes", "label", "shard", "features", "mask", "given"),
    *("resume", "init", "data.path", "data.root"),
}
"""Under -m, commas part their values."""
TEXT_KEYS = TEXT_SETTINGS | SWEPT_TEXT
"""Their values are taken as typed."""
SWEEP_FLAGS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
FOLDER_FLAGS = {"-cd", "--config-dir", "-cp", "--config-path"}
QUOTED = r"\"(?:\\.|[^\"])*\"|'(?:\\.|[^'])*'"


def for_hydra(arguments: list[str], command: str) -> list[str]:
    """The arguments as Hydra's overrides, and then the flags, which it refuses among those."""
    sweep, overrides, flags = bool(SWEEP_FLAGS & set(arguments)), [], []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        takes_value = before.startswith("-") and before not in (*SWEEP_FLAGS, "--run", "--resolve")
        is_value = before in FOLDER_FLAGS or (takes_value and "=" not in before + argument)
        if argument.startswith("-") or is_value:
            flags.append(argument)
        else:
            overrides.append(_override(argument, command, sweep))
    return overrides + flags


def _override(argument: str, command: str, sweep: bool) -> str:
    """Quote a path or a name against Hydra's grammar. A Trainer and a network take any key."""
    key, equals, value = argument.partition("=")
    if key == "model" and command != "train":
        key = "model.path"  # Hydra would take a bare `model` for the config group of that name.
    name, has_quotes = key.lstrip("+"), bool({"'", '"'} & set(value))
    if name == "experiment":
        key = name
    elif name == "logger.tags":
        if not has_quotes:  # A tag such as 1e3 stays text too.
            tags = filter(None, map(str.strip, value.strip("[]").split(",")))
            value = f"[{','.join(map(_quoted, tags))}]"
    elif equals and name in TEXT_KEYS:
        texts = _choices(value) if sweep and name in SWEPT_TEXT else [value]
        if not all(texts):
            raise RevgenError(f"A value in {argument} is empty. Fill it in, or leave it out.")
        value = ",".join(x if re.fullmatch(QUOTED, x) else _quoted(x) for x in texts)
    elif not has_quotes and (sweep or value.startswith("[") or "," not in value):
        # Hydra would read a number with leading zeros as text.
        value = re.sub(r"(?<![^\[, ])0+(?=\d[\d.]*(?:[\], ]|$))", "", value)
    return ("++" if key.startswith(("trainer.", "model.network.")) else "") + key + equals + value


def _choices(value: str) -> list[str]:
    """The parts between commas. A part in quotes stays whole, as does a path that exists."""
    if os.path.lexists(as_path(value)):
        return [value]
    return re.findall(rf"\s*({QUOTED}|[^,]*?)\s*,", value + ",")


def _quoted(text: str) -> str:
    uninterpolated = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(uninterpolated, Quote.double).with_quotes()
