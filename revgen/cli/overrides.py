"""A command line, rewritten in Hydra's grammar so that it means what was typed."""

import re

from hydra.core.override_parser.types import Quote, QuotedString

from revgen.errors import RevgenError

TEXT_KEYS = {
    *("out", "resume", "init", "model.path", "images", "to", "codes", "label", "shard", "features"),
    *("data.path", "data.root", "data.cache", "trainer.default_root_dir"),
    *("logger.project", "logger.entity", "logger.name", "logger.group"),
}
"""Their values are taken as typed."""


def for_hydra(arguments: list[str], command: str) -> list[str]:
    """The arguments as Hydra's overrides."""
    overrides = [_override(argument, command) for argument in arguments]
    return _at_top_level(overrides) if command == "train" else overrides


def _override(argument: str, command: str) -> str:
    """Quote a path or a name against Hydra's grammar. A Trainer and a network take any key."""
    key, equals, value = argument.partition("=")
    if key == "model" and command != "train":
        key = "model.path"  # Hydra would take a bare `model` for the config group of that name.
    already_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if equals and key.lstrip("+") in TEXT_KEYS and not already_quoted:
        if not value:
            raise RevgenError(f"{argument} is empty. Give it a value, or leave it out.")
        value = _quoted(value)
    if key == "logger.tags" and not {"'", '"'} & set(value):  # A tag such as 1e3 stays text too.
        tags = filter(None, map(str.strip, value.strip("[]").split(",")))
        value = f"[{','.join(map(_quoted, tags))}]"
    return ("++" if key.startswith(("trainer.", "model.network.")) else "") + key + equals + value


def _at_top_level(overrides: list[str]) -> list[str]:
    """Place the last experiment's keys. After a byte order mark, Hydra misses the file's header."""
    presets = [x for x in overrides if x.lstrip("+").startswith("experiment=")]
    if not presets:
        return overrides
    at, preset = overrides.index(presets[0]), presets[-1].partition("=")[2]
    rest = [x for x in overrides[at:] if x not in presets]
    return [*overrides[:at], "~experiment", f"+experiment@_global_={preset}", *rest]


def _quoted(text: str) -> str:
    uninterpolated = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(uninterpolated, Quote.double).with_quotes()
