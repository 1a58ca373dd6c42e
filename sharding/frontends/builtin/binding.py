"""A model's weights, found in a checkpoint and checked against it."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from sharding.config import parse_rules
from sharding.errors import InputError
from sharding.frontends.builtin.base_settings import HEAD
from sharding.frontends.builtin.settings import Settings
from sharding.frontends.stored_weights import SAME_MODEL, absent, check_is_float, check_shape, renamed
from sharding.frontends.unused import check_layers
from sharding.ir.outline import Caching, Outline, State, StateSplit, Weight
from sharding.ir.paging import PAGE_SIZE, PAGES, WINDOW_PAGES
from sharding.theta import Lazy, Theta, stack
from sharding.theta.layout import Shape

_PLAIN = Caching()
# The tensor that holds a projection of all experts, the projection's section of it, and how many it has.
_FUSED_EXPERTS = {
    "gate_proj": ("gate_up_proj", 0, 2),
    "up_proj": ("gate_up_proj", 1, 2),
    "down_proj": ("down_proj", 0, 1),
}


def outline_family(theta: Theta, settings: Settings, caching: Caching = _PLAIN) -> Outline:
    weights = tuple(_Binder(theta, settings).weights())
    decodes = settings.kind == "decoder"
    used = {key for weight in weights for key in weight.keys}
    rules = Path(__file__).with_name(f"{settings.architecture}.yaml")
    outline = Outline(
        family=settings.family,
        layers=settings.layers,
        weights=weights,
        unused=tuple(sorted(key for key in theta if key not in used)),
        kind="decoder" if decodes else "forward",
        states=tuple(_caches(settings, caching)) if decodes else (),
        sizes=settings.sizes(),
        rules=parse_rules(rules),
        expert_rules=parse_rules(rules, "expert_rules"),
        head=HEAD if decodes else None,
        max_context=settings.max_context,
        refill_at=settings.refill_at,
        input_defaults={} if decodes else {"token_type_ids": 0},
        settings=settings.as_json(),
        identity=repr((settings, caching)),
        chosen_experts=settings.chosen_experts,
    )
    check_layers(outline, theta)
    return outline


def _caches(settings: Settings, caching: Caching) -> Iterator[State]:
    """A page holds the keys and then the values of its tokens."""
    shape = (2, settings.kv_heads, PAGE_SIZE, settings.head_dim)
    for layer in range(settings.layers):
        path = f"{settings.layers_path}.{layer}"
        split = StateSplit(1, f"{path}.{settings.attention_output}", settings.head_dim)
        window = settings.window_of(layer)
        yield State(
            f"{path}.cache",
            (layer,),
            "paged",
            shape,
            caching.dtype,
            split,
            window,
            WINDOW_PAGES if caching.keeps_windows and window else PAGES,
        )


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
            raise absent(key, shape, "config.json", SAME_MODEL)
        check_is_float(tensor)
        check_shape(tensor, shape, "config.json", SAME_MODEL)
        return tensor

    def _missing(self, name: str, shape: Shape, layer: int | None) -> InputError:
        if name == HEAD:
            hint = "if the head shares the embedding, set `tie_word_embeddings` to true in config.json"
            return absent(name, shape, "config.json", hint)
        spellings = self._settings.spellings(name)
        stored = {path for key in self._theta for path in _paths(key)}
        # Name it in the checkpoint's own style: by the spelling that starts most like the stored keys.
        key = max(spellings, key=lambda spelling: len(stored.intersection(_paths(spelling))))
        if layer and f"{key.partition(f'.{layer}.')[0]}.{layer}" not in stored:
            hint = f"config.json gives {self._settings.layers} layers, but the weights have no layer {layer}"
        else:
            hint = renamed(min(spellings, key=len), self._theta) or SAME_MODEL
        return absent(key, shape, "config.json", hint)


def _paths(key: str) -> Iterator[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return accumulate(key.split("."), "{}.{}".format)
