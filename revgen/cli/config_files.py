"""A reader of config files for Hydra, which parses values as the command line does."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from revgen.errors import RevgenError
from revgen.storage.typed_yaml import parse

SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")


class ConfigFiles(FileConfigSource):
    """A folder of configs. An experiment sets top-level keys, even without a `@package` line."""

    text_keys: Collection[str] = ()

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path, group = self._files(config_path)[0], config_path.partition("/")[0]
        content = path.read_bytes()
        config = OmegaConf.create()
        for key, value in _parsed(path, content, group, self.text_keys).items():
            OmegaConf.update(config, str(key), value)  # A key may be dotted, as in a command.
        header = self._get_header_dict(content.decode("utf-8-sig", "ignore"))
        if group == "experiment":
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, self.full_path(), config, header)

    def _files(self, config_path: str) -> list[Path]:
        suffixes = ("",) if config_path.endswith(SUFFIXES) else SUFFIXES
        paths = (Path(self.path, config_path + suffix) for suffix in suffixes)
        return [path for path in paths if path.is_file()]


@contextlib.contextmanager
def use_config_reader(text_keys: Collection[str]) -> Iterator[None]:
    """Have Hydra read every config folder with `ConfigFiles`, keeping these keys' values text."""
    ConfigFiles.text_keys = text_keys
    Plugins.instance()  # The first call registers Hydra's own readers.
    readers = SourcesRegistry.instance().types
    before, readers["file"] = readers["file"], ConfigFiles
    try:
        yield
    finally:
        readers["file"] = before


def _parsed(path: Path, content: bytes, group: str, text_keys: Collection[str]) -> dict:
    try:
        settings = parse(content, {*text_keys, *(x.removeprefix(f"{group}.") for x in text_keys)})
    except yaml.reader.ReaderError as error:
        raise RevgenError(f"{path} is not text in UTF-8. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise RevgenError(f"Cannot read {path}{line}: {cause}.") from error
    if not isinstance(settings, dict):
        raise RevgenError(f"{path} holds no settings. Write them as lines like `minutes: 10`.")
    return settings
