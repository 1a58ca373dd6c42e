"""A model's weights, found in a checkpoint and checked against it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import ml_dtypes
import numpy as np

from sharding import models
from sharding.config import parse_rules
from sharding.errors import InputError, did_you_mean
from sharding.models.base_settings import HEAD
from sharding.models.settings import Settings, read_settings
from sharding.plan.outline import Cache, Outline, Weight
from sharding.theta import Lazy, Theta, stack
from sharding.theta.layout import Shape

_FLOATS = tuple(map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16)))
_MAX_COMPARED = 2000  # keys; looking for a similar one is slow
# The tensor that holds a projection of all experts, the projection's section of it, and how many it has.
_FUSED_EXPERTS = {
    "gate_proj": ("gate_up_proj", 0, 2),
    "up_proj": ("gate_up_proj", 1, 2),
    "down_proj": ("down_proj", 0, 1),
}
_SAME_MODEL = "check that config.json and the weights come from the same model"


def outline_family(theta: Theta) -> Outline:
    """The outline of the built-in family that the checkpoint's `config.json` names."""
    settings = read_settings(theta.config, theta.checkpoint.config_position)
    weights = tuple(_Binder(theta, settings).weights())
    used = {key for weight in weights for key in weight.keys}
    rules = Path(models.__file__).with_name(f"{settings.architecture}.yaml")
    return Outline(
        family=settings.family,
        layers=settings.layers,
        weights=weights,
        unused=tuple(sorted(key for key in theta if key not in used)),
        caches=tuple(_caches(settings)) if settings.kind == "decoder" else (),
        sizes=settings.sizes(),
        rules=parse_rules(rules),
        expert_rules=parse_rules(rules, "expert_rules"),
        max_context=settings.max_context,
    )


def bind_names(theta: Theta, shapes: Mapping[str, Shape]) -> dict[str, Lazy]:
    """The tensors of a user's own module, whose state-dict keys are the checkpoint's."""
    advice = "the module's state-dict keys and shapes must be the checkpoint's"
    for name, shape in shapes.items():
        if name not in theta:
            spare = [key for key in theta if key not in shapes]
            raise _absent(name, shape, "the module", _nearest(name, spare) or advice)
        _check_shape(theta[name], shape, "the module", advice)
    return {name: theta[name] for name in shapes}


def _caches(settings: Settings) -> Iterator[Cache]:
    for layer in range(settings.layers):
        path = f"{settings.layers_path}.{layer}"
        follow = f"{path}.{settings.attention_output}"
        yield Cache(f"{path}.cache", layer, settings.kv_heads, settings.head_dim, follow)


class _Binder:
    def __init__(self, theta: Theta, settings: Settings) -> None:
        self._theta = theta
        self._settings = settings

    def weights(self) -> Iterator[Weight]:
        settings = self._settings
        for name, shape in settings.shapes_before_layers().items():
            yield self._weight(name, shape, needed_at=0)
        for layer in range(settings.layers):
            for inner, shape in settings.layer_shapes(layer).items():
                name = f"{settings.layers_path}.{layer}.{inner}"
                if len(shape) == 3:
                    tensor, keys = self._experts(name, shape, layer)
                    yield Weight(name, tensor, keys, (layer,), layer, stacked=True)
                else:
                    yield self._weight(name, shape, layer, layer)
        for name, shape in settings.shapes_after_layers().items():
            yield self._weight(name, shape, needed_at=settings.layers - 1)

    def _weight(self, name: str, shape: Shape, needed_at: int, layer: int | None = None) -> Weight:
        key = self._find(name) or self._find_tied(name)
        if key is None:
            raise self._missing(name, shape, layer)
        return Weight(name, self._checked(key, shape), (key,), (needed_at,), layer)

    def _experts(self, name: str, shape: Shape, layer: int) -> tuple[Lazy, tuple[str, ...]]:
        path, projection, _ = name.rsplit(".", 2)
        first = f"{path}.0.{projection}.weight"
        if key := self._find(first):
            before, _, after = key.rpartition(".0.")
            keys = tuple(f"{before}.{expert}.{after}" for expert in range(shape[0]))
            return stack([self._checked(key, shape[1:]) for key in keys], name), keys
        # transformers can also save them as it holds them: stacked, with gate and up in one tensor.
        stored, section, sections = _FUSED_EXPERTS[projection]
        key = self._find(f"{path}.{stored}")
        if key is None:
            raise self._missing(first, shape[1:], layer)
        count, rows, columns = shape
        fused = self._checked(key, (count, sections * rows, columns))
        return fused.cut(1, [(section * rows, (section + 1) * rows)]), (key,)

    def _find(self, name: str) -> str | None:
        keys = [key for key in self._settings.spellings(name) if key in self._theta]
        if len(keys) > 1:
            raise InputError(
                f"the checkpoint has both `{keys[0]}` and `{keys[1]}`, two names for one weight",
                hint="it mixes the files of two models or two saves; keep one of them",
            )
        return keys[0] if keys else None

    def _find_tied(self, name: str) -> str | None:
        """Only for a weight that is not stored: as in transformers, a stored head wins over the tie."""
        partners = {HEAD: self._settings.embedding, self._settings.embedding: HEAD}
        return self._find(partners[name]) if self._settings.tied and name in partners else None

    def _checked(self, key: str, shape: Shape) -> Lazy:
        tensor: Lazy | None = self._theta.get(key)
        if tensor is None:
            raise _absent(key, shape, "config.json", _SAME_MODEL)
        if tensor.quantization is None and tensor.dtype not in _FLOATS:
            raise InputError(
                f"`{key}` is stored as {tensor.dtype}, with no quantization that shardc knows",
                hint="save it as float32, float16 or bfloat16, "
                "or restore `quantization_config` in config.json",
            )
        _check_shape(tensor, shape, "config.json", _SAME_MODEL)
        return tensor

    def _missing(self, name: str, shape: Shape, layer: int | None) -> InputError:
        if name == HEAD:
            hint = "if the head shares the embedding, set `tie_word_embeddings` to true in config.json"
            return _absent(name, shape, "config.json", hint)
        spellings = self._settings.spellings(name)
        stored = {path for key in self._theta for path in _paths(key)}
        # Name it in the checkpoint's own style: by the spelling that starts most like the stored keys.
        key = max(spellings, key=lambda spelling: len(stored.intersection(_paths(spelling))))
        if layer and f"{key.partition(f'.{layer}.')[0]}.{layer}" not in stored:
            hint = f"config.json gives {self._settings.layers} layers, but the weights have no layer {layer}"
        else:
            hint = _renamed(min(spellings, key=len), self._theta) or _SAME_MODEL
        return _absent(key, shape, "config.json", hint)


def _paths(key: str) -> Iterator[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return accumulate(key.split("."), "{}.{}".format)


def _absent(key: str, shape: Shape, needer: str, hint: str) -> InputError:
    return InputError(
        f"the checkpoint has no `{key}`, which {needer} needs with shape {list(shape)}", hint=hint
    )


def _check_shape(tensor: Lazy, shape: Shape, needer: str, hint: str) -> None:
    if tensor.shape != tuple(shape):
        message = (
            f"`{tensor.name}` is stored with shape {list(tensor.shape)}, but {needer} needs {list(shape)}"
        )
        raise InputError(message, hint=hint)


def _renamed(name: str, keys: Iterable[str]) -> str | None:
    """A hint for a weight that is there, but under another prefix."""
    found = next((key for key in keys if key.endswith(f".{name}") or name.endswith(f".{key}")), None)
    return found and f"it has `{found}`; the prefixes differ"


def _nearest(name: str, keys: Sequence[str]) -> str | None:
    return _renamed(name, keys) or did_you_mean(name, keys[:_MAX_COMPARED])
