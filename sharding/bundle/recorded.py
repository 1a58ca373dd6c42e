"""What a bundle keeps of its own export: the config, and the checkpoint's headers."""

import json
from dataclasses import replace

import numpy as np

from sharding.bundle.manifest import MANIFEST
from sharding.bundle.reading import Bundle
from sharding.bundle.side_files import SideFiles
from sharding.config import Config
from sharding.config.load import parse_config
from sharding.config.text import as_text
from sharding.config.types import DEFAULT_LIMITS, Factory, InputSpec, Renaming
from sharding.errors import InputError
from sharding.theta import Checkpoint, Theta
from sharding.theta.json_file import parse_json


def recorded_config(bundle: Bundle) -> Config:
    manifest, path = bundle.manifest, bundle.folder / MANIFEST
    # The limits of an own module's sizes are no limits to a config without `model`.
    usual = {name: limit for name, limit in manifest.limits.items() if name in DEFAULT_LIMITS}
    try:
        config = parse_config(
            as_text(json.dumps({**(manifest.config or {}), "weights": ".", "limits": usual}), path)
        )
    except InputError as error:
        raise InputError(f"{path}: in `config`, {error.message}", hint=error.hint) from None
    factory = None
    if own := manifest.model.factory:
        source = bundle.resolve(own.source) if own.source.endswith(".py") else own.source
        inputs = tuple(InputSpec(it.name, it.shape, it.dtype) for it in manifest.model.inputs)
        rename, minimums = tuple(Renaming(*it) for it in own.rename), manifest.model.minimums or {}
        factory = Factory(source, own.function, own.layers, inputs, rename=rename, minimums=minimums)
    return replace(config, limits=dict(manifest.limits), model=factory)


def recorded_theta(bundle: Bundle) -> Theta | None:
    """The weights as descriptions only. None for a bundle of version 1 that holds no config.json."""
    weights, model = bundle.manifest.weights, bundle.manifest.model
    text = json.dumps(model.settings) if model.factory else weights.config
    if text is None and (kept := SideFiles(bundle, None).json("config.json")):
        text = json.dumps(kept)
    if text is None:
        return None
    config = parse_json(text, f"the config.json in {bundle.folder / MANIFEST}")
    tensors = {key: (np.dtype(it.dtype), it.shape) for key, it in weights.tensors.items()}
    return Theta(Checkpoint.described(str(bundle.folder), config, tensors, weights.side_files or {}))
