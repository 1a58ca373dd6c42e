"""A checkpoint: its config.json, its weight files' headers and its side files."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from sharding.errors import InputError, Position, did_you_mean
from sharding.theta import mistral_layout
from sharding.theta.discovery import discover, read_entry
from sharding.theta.formats import weights_named_by
from sharding.theta.json_file import JsonFile, read_json_file, read_json_value
from sharding.theta.layout import DType, Shape
from sharding.theta.module_folders import folders_of_modules, headers_of_modules
from sharding.theta.schemes import SIDE_FILES, Scheme, declared_quantization, read_schemes
from sharding.theta.source import HUB_PREFIX, Folder, Source, stays_inside
from sharding.theta.storage import FileStorage, WeightFile

__all__ = ["HUB_PREFIX", "Checkpoint"]

MAX_CONFIG_BYTES = 10_000_000


class Checkpoint:
    """Opening one reads config.json, the index and the headers, and nothing else."""

    location: str  # an absolute path, or hf://org/name@commit[/path]
    config: dict[str, Any]  # with what other files add to config.json, or say in its place
    config_json: dict[str, Any]
    schemes: tuple[Scheme, ...]
    files: tuple[WeightFile, ...]
    storages: dict[str, FileStorage]  # by key
    warnings: tuple[str, ...]
    unreadable: InputError | None = None  # why its settings describe no model that shardc knows

    def __init__(self, location: str | Path) -> None:
        self._root, entry = open_source(location)
        self.location = os.path.join(self._root.location, entry) if entry else self._root.location
        self._source, self._settings = self._root, dict[str, Any]()
        model_folder, *module_folders = folders_of_modules(self._root) or [""]
        if model_folder and not entry and self._root.within(model_folder).has("config.json"):
            self._source = self._root.within(model_folder)
        self._config = self._read_json("config.json")
        self.config = self.config_json = self._config.data
        self.schemes = self._read_schemes()  # first, so that a refusal names the scheme, not a dtype
        found = read_entry(self._source, entry) if entry else discover(self._source, self.config)
        self._module_headers = headers_of_modules(self._root, module_folders)
        headers = [*found.headers, *self._module_headers]
        self.files = tuple(file for file, _ in headers)
        self.storages = {storage.key: storage for _, storages in headers for storage in storages}
        if mistral_layout.EMBEDDING in self.storages and self._source.has(mistral_layout.PARAMS):
            self._read_params()
        self.warnings = self._source.warnings + found.warnings
        if not entry and self._source.has("adapter_config.json"):
            self.warnings += (f"the adapter in {self.location} is not applied unless `adapter` names it",)

    @classmethod
    def described(
        cls,
        location: str,
        config: JsonFile,
        tensors: Mapping[str, tuple[DType, Shape]],
        settings: Mapping[str, Any],
    ) -> Self:
        """One of which only the settings and headers are at hand. Its side files are in `location`."""
        checkpoint, nowhere = cls.__new__(cls), WeightFile("", location, 0, lambda: None)
        checkpoint._root = checkpoint._source = Folder(Path(location))
        checkpoint.location, checkpoint._module_headers = location, []
        checkpoint._config, checkpoint.config, checkpoint.config_json = config, config.data, config.data
        checkpoint.schemes = read_schemes(config.data, config.position)
        checkpoint.files, checkpoint.warnings, checkpoint._settings = (), (), dict(settings)
        checkpoint.storages = {key: FileStorage(nowhere, key, *form, 0) for key, form in tensors.items()}
        return checkpoint

    def file(self, name: str) -> Path | None:
        """A side file such as tokenizer.json, downloaded if need be; None if the checkpoint has none."""
        if not stays_inside(name):
            raise InputError(f"{name!r} is outside the checkpoint {self.location}")
        return self._source.file(name) or self._root.file(name)

    def settings_in(self, name: str) -> Any:
        """What a JSON file beside config.json holds; None if there is no such file."""
        if name not in self._settings:
            path = self.file(name)
            self._settings[name] = path and read_json_value(
                path, f"{self._source.location}/{name}", MAX_CONFIG_BYTES
            )
        return self._settings[name]

    def config_position(self, key: str) -> Position | None:
        """Where config.json has `key`, which may be a dotted path such as `rope_scaling.type`."""
        in_params = self._config.where.endswith(mistral_layout.PARAMS)
        return self._config.position(mistral_layout.key_in_params(key) if in_params else key)

    def fetch(self, keys: Iterable[str]) -> None:
        """Download the files that hold these keys. A quantized weight's key stands for all of its parts."""
        wanted = set(keys)
        held = [
            (name, storage.file.name)
            for key, storage in self.storages.items()
            for name in weights_named_by(key)
            if name in wanted
        ]
        if absent := wanted.difference(name for name, _ in held):
            raise InputError(f"{self.location} has no tensor `{min(absent)}`")
        files, of_modules = {file for _, file in held}, {file.name for file, _ in self._module_headers}
        self._source.fetch(sorted(files - of_modules))
        self._root.fetch(sorted(files & of_modules))

    def _read_json(self, name: str) -> JsonFile:
        where, path = f"{self._source.location}/{name}", self._source.file(name)
        return read_json_file(path, where, MAX_CONFIG_BYTES) if path else JsonFile(where, "", {})

    def _read_params(self) -> None:
        """They describe these weights, whatever config.json says. An own module may still not need them."""
        params = self._read_json(mistral_layout.PARAMS)
        try:
            self._config, self.config = params, mistral_layout.as_config(params)
        except InputError as refusal:
            self.unreadable = refusal

    def _read_schemes(self) -> tuple[Scheme, ...]:
        """Settings that only a side file has count as config.json's, and so go into a bundle with it."""
        if declared_quantization(self.config) or "model_type" not in self.config:
            return read_schemes(self.config, self._config.position)
        for name in filter(self._source.has, SIDE_FILES):
            file = self._read_json(name)
            section = {"quantization_config": {"quant_method": SIDE_FILES[name]} | file.data}
            if schemes := read_schemes(section, partial(_position_within, file)):
                self.config = self.config | section
                return schemes
        return ()


def _position_within(file: JsonFile, key: str) -> Position | None:
    return file.position(key.partition(".")[2])


def open_source(location: str | Path) -> tuple[Source, str | None]:
    """The source, and the file in it if `location` names one."""
    text = os.fspath(location)
    if not text or "\0" in text:
        raise InputError(
            f"{text!r} is not a path", hint="give a folder, a .safetensors file or hf://org/name"
        )
    if text.startswith(HUB_PREFIX):
        from sharding.theta.hub import open_address  # here, because huggingface_hub is slow to import

        return open_address(text)
    path = _absolute(text)
    if os.path.isdir(path):
        return Folder(path), None
    if os.path.lexists(path):
        return Folder(path.parent), path.name
    raise InputError(f"{text} does not exist", hint=_missing_hint(text, path))


def _absolute(text: str) -> Path:
    """Symlinks stay, as config.json lies beside a cache's link. Only those before a `..` must be followed."""
    path = Path()
    for part in Path(os.path.expanduser(text)).absolute().parts:
        path = Path(os.path.realpath(path)).parent if part == ".." else path / part
    return path


def _missing_hint(text: str, path: Path) -> str:
    if (
        "://" not in text
        and text.count("/") == 1
        and not text.startswith(("/", ".", "~"))
        and not path.parent.exists()
    ):
        fallback = f"for a model on the Hugging Face Hub, write {HUB_PREFIX}{text}"
    else:
        fallback = f"weights are a folder, a .safetensors file, an index or {HUB_PREFIX}org/name"
    try:
        return did_you_mean(path.name, os.listdir(path.parent)) or fallback
    except OSError:
        return fallback
