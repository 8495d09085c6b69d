"""Rewrites a command line for Hydra, whose grammar would misread many paths and names."""

import os
import re
from collections.abc import Collection

from hydra.core.override_parser.types import Quote, QuotedString

from revgen.errors import RevgenError
from revgen.storage.output import as_path

NEVER_SPLIT = ("out", "data.cache", "logger.", "trainer.")
"""The text keys whose commas do not separate the values of a sweep."""
SWEEP_FLAGS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
FOLDER_FLAGS = {"-cd", "--config-dir", "-cp", "--config-path"}
QUOTED = r"\"(?:\\.|[^\"])*\"|'(?:\\.|[^'])*'"


def for_hydra(arguments: list[str], text_keys: Collection[str]) -> list[str]:
    """The arguments with the overrides first, because Hydra refuses a flag between two of them."""
    sweep, overrides, flags = bool(SWEEP_FLAGS & set(arguments)), [], []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        takes_value = before.startswith("-") and before not in (*SWEEP_FLAGS, "--run", "--resolve")
        is_value = before in FOLDER_FLAGS or (takes_value and "=" not in before + argument)
        if argument.startswith("-") or is_value:
            flags.append(argument)
        else:
            overrides.append(_override(argument, text_keys, sweep))
    return overrides + flags


def _override(argument: str, text_keys: Collection[str], sweep: bool) -> str:
    """One override, with text quoted. `++` lets the Trainer and a user's network take any key."""
    key, equals, value = argument.partition("=")
    if key == "model" and "model.path" in text_keys:
        key = "model.path"  # Hydra would take a bare `model` for the config group of that name.
    name, has_quotes = key.lstrip("+"), bool({"'", '"'} & set(value))
    if name == "experiment":
        key = name
    elif name == "logger.tags":
        if not has_quotes:  # A tag such as 1e3 stays text too.
            tags = filter(None, map(str.strip, value.strip("[]").split(",")))
            value = f"[{','.join(map(_quoted, tags))}]"
    elif equals and name in text_keys:
        texts = _split(value) if sweep and not name.startswith(NEVER_SPLIT) else [value]
        if not all(texts):
            raise RevgenError(f"A value in {argument} is empty. Fill it in, or leave it out.")
        value = ",".join(x if re.fullmatch(QUOTED, x) else _quoted(x) for x in texts)
    elif not has_quotes and (sweep or value.startswith("[") or "," not in value):
        # Hydra would read a number with leading zeros as text.
        value = re.sub(r"(?<![^\[, ])0+(?=\d[\d.]*(?:[\], ]|$))", "", value)
    return ("++" if key.startswith(("trainer.", "model.network.")) else "") + key + equals + value


def _split(value: str) -> list[str]:
    """Split a sweep's values at commas, except inside quotes or in a path that exists."""
    if os.path.lexists(as_path(value)):
        return [value]
    return re.findall(rf"\s*({QUOTED}|[^,]*?)\s*,", value + ",")


def _quoted(text: str) -> str:
    uninterpolated = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(uninterpolated, Quote.double).with_quotes()
