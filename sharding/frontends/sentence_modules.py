"""The modules that a sentence-transformers folder puts after its transformer, as plain data."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from sharding.bundle.manifest import Manifest
from sharding.errors import InputError
from sharding.frontends.sentence_settings import NotImplementedSetting, ReadJson, read_text_settings
from sharding.frontends.stored_weights import absent, check_is_float, check_shape
from sharding.ir.outline import Outline, Weight
from sharding.theta import Checkpoint, Theta
from sharding.theta.layout import Shape
from sharding.theta.module_folders import MODULES, key_prefix

EMBEDDINGS = "embeddings"  # the output
PROMPT_MASK = "prompt_mask"  # an input: 1 at the tokens that pooling leaves out
TOKENS, SENTENCE = "token_embeddings", "sentence_embedding"  # what modules pass on
RESTORE = "restore the files that sentence-transformers wrote"

# In the order in which their results are joined.
_MODE_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("ELU", "GELU", "Identity", "LeakyReLU", "Mish", "ReLU", "SiLU", "Sigmoid", "Softplus", "Tanh")
Size = Annotated[int, msgspec.Meta(ge=1)]


class Module(msgspec.Struct, frozen=True, kw_only=True):
    """One entry of modules.json, with the settings in its folder."""

    prefix: str = ""  # of its weights' keys

    def shapes(self) -> dict[str, Shape]:
        return {}


class Pooling(Module, frozen=True):
    pooling_mode: tuple[str, ...]
    include_prompt: bool = True


class Dense(Module, frozen=True):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = SENTENCE
    module_output_name: str | None = None

    @property
    def activation(self) -> str:
        return self.activation_function.rpartition(".")[2]

    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"linear.weight": (self.out_features, self.in_features)}
        if self.bias:
            shapes["linear.bias"] = (self.out_features,)
        if self.use_residual and self.in_features != self.out_features:
            shapes["residual.weight"] = (self.out_features, self.in_features)
        return shapes


class LayerNorm(Module, frozen=True):
    dimension: Size

    def shapes(self) -> dict[str, Shape]:
        return {"norm.weight": (self.dimension,), "norm.bias": (self.dimension,)}


class Normalize(Module, frozen=True):
    module_input_name: str = SENTENCE
    module_output_name: str | None = None


class WeightedLayerPooling(Module, frozen=True):
    num_hidden_layers: Size = 12
    layer_start: Annotated[int, msgspec.Meta(ge=0)] = 4

    def shapes(self) -> dict[str, Shape]:
        return {"layer_weights": (self.num_hidden_layers + 1 - self.layer_start,)}


_KINDS = {kind.__name__: kind for kind in Module.__subclasses__()}


@dataclass(frozen=True)
class Embedder:
    """How a folder makes one vector of the transformer's results."""

    modules: tuple[Module, ...] = ()  # none if something is not implemented
    truncate_dim: int | None = None
    files: tuple[str, ...] = ()  # that say so
    why_not: str = ""

    @property
    def shapes(self) -> dict[str, Shape]:
        return {f"{it.prefix}.{name}": shape for it in self.modules for name, shape in it.shapes().items()}

    @property
    def excludes_prompt(self) -> bool:
        return any(isinstance(it, Pooling) and not it.include_prompt for it in self.modules)

    @property
    def reads_all_layers(self) -> bool:
        return any(isinstance(it, WeightedLayerPooling) for it in self.modules)

    def added_to(self, outline: Outline, theta: Theta) -> Outline:
        self.check_weights(theta)
        known = {weight.name for weight in outline.weights}
        added = [
            Weight(key, theta[key], (key,), (outline.layers - 1,)) for key in self.shapes if key not in known
        ]
        return replace(
            outline,
            weights=(*outline.weights, *added),
            unused=tuple(key for key in outline.unused if key not in self.shapes),
            input_defaults={**outline.input_defaults, **({PROMPT_MASK: 0} if self.excludes_prompt else {})},
            side_files=(*outline.side_files, *self.files),
            notes=(*outline.notes, f"leaving out `{EMBEDDINGS}`: {self.why_not}")
            if self.why_not
            else outline.notes,
            identity=outline.identity and outline.identity + repr(self),
        )

    def check_weights(self, theta: Theta) -> None:
        for key, shape in self.shapes.items():
            if key not in theta:
                raise absent(key, shape, MODULES, RESTORE)
            check_shape(theta[key], shape, "its module's config.json", RESTORE)
            check_is_float(theta[key])


def read_embedder(checkpoint: Checkpoint) -> Embedder | None:
    """None unless it is a sentence-transformers folder."""
    embedder = _read(checkpoint.settings_in, checkpoint)
    for module in embedder.modules if embedder else ():
        if module.shapes() and not any(key.startswith(f"{module.prefix}.") for key in checkpoint.storages):
            assert embedder
            why_not = f"`{module.prefix}` has no model.safetensors; save it again with sentence-transformers"
            return Embedder(files=embedder.files, why_not=why_not)
    return embedder


def module_differences(manifest: Manifest, theta: Theta) -> Iterator[str]:
    """Why a checkpoint makes other embeddings than the bundle's modules."""
    recorded, checkpoint = manifest.weights.side_files or {}, theta.checkpoint
    if MODULES in recorded and any(spec.name == EMBEDDINGS for spec in manifest.model.outputs):
        compiled = _read(lambda name: recorded.get(name) or checkpoint.settings_in(name), checkpoint)
        found = _read(checkpoint.settings_in, checkpoint)
        assert compiled
        if found and (found.modules, found.truncate_dim) != (compiled.modules, compiled.truncate_dim):
            yield f"the modules that its {MODULES} lists, or their settings, are not those that were compiled"


class _Entry(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Any other package's class is the checkpoint's own code."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def _read(read_json: ReadJson, checkpoint: Checkpoint) -> Embedder | None:
    files = []

    def read(name: str) -> Any:
        if (found := read_json(name)) is not None:
            files.append(name)
        return found

    if (listed := read(MODULES)) is None:
        return None
    try:
        first, *others = msgspec.convert(listed, Annotated[list[_Entry], msgspec.Meta(min_length=1)])
        if first.kind != "Transformer":
            raise NotImplementedSetting(f"the module `{first.kind}` is not implemented")
        settings = read_text_settings(read)
        without_effect = {"Dropout"}
        keeps_layers = settings.keeps_hidden_states
        if not (checkpoint.config.get("output_hidden_states") if keeps_layers is None else keeps_layers):
            without_effect.add("WeightedLayerPooling")
        modules = tuple(_module(entry, read) for entry in others if entry.kind not in without_effect)
        _check_flow(modules)
    except NotImplementedSetting as error:
        return Embedder(files=tuple(files), why_not=str(error))
    except msgspec.ValidationError as error:
        message = f"cannot read the sentence-transformers settings of {checkpoint.location}: {error}"
        raise InputError(message, hint=RESTORE) from None
    return Embedder(modules, settings.truncate_dim, tuple(files))


def _module(entry: _Entry, read: ReadJson) -> Module:
    if entry.kind not in _KINDS:
        raise NotImplementedSetting(f"the module `{entry.kind}` is not implemented")
    file = posixpath.join(entry.path, "config.json")
    if (found := read(file) if entry.path else None) is None and entry.kind != "Normalize":
        raise NotImplementedSetting(f"there is no {file}")
    settings = msgspec.convert(found or {}, dict[str, Any])
    if entry.kind == "Pooling":
        settings = settings | {"pooling_mode": _pooling_modes(settings)}
    module = msgspec.convert(settings, _KINDS[entry.kind])
    if isinstance(module, Dense) and not (
        module.activation_function.startswith("torch.") and module.activation in _ACTIVATIONS
    ):
        raise NotImplementedSetting(f"the activation `{module.activation_function}` is not implemented")
    return msgspec.structs.replace(module, prefix=key_prefix(entry.path) if module.shapes() else "")


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    named = msgspec.convert(settings.get("pooling_mode", []), str | list[str])
    flagged = [mode for mode, flag in _MODE_FLAGS.items() if settings.get(f"pooling_mode_{flag}")]
    modes = [named] if isinstance(named, str) else named or flagged or ["mean"]
    if unknown := set(modes).difference(_MODE_FLAGS):
        raise NotImplementedSetting(f"pooling by `{min(unknown)}` is not implemented")
    return modes


def _check_flow(modules: tuple[Module, ...]) -> None:
    made = {TOKENS}
    for module in modules:
        if isinstance(module, Pooling):
            made.add(SENTENCE)
        elif isinstance(module, Dense | Normalize | LayerNorm):
            if (taken := getattr(module, "module_input_name", SENTENCE)) in made:
                made.add(getattr(module, "module_output_name", None) or taken)
            elif not isinstance(module, Normalize):  # which skips what is not there
                raise NotImplementedSetting(f"no module before `{module.prefix}` gives `{taken}`")
    if not any(isinstance(module, Pooling) for module in modules):
        raise NotImplementedSetting(f"{MODULES} lists no Pooling")
