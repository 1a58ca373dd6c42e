"""From a traced model to its analysis: the weights that it reads, and how to split them and its state."""

import fnmatch
import glob
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from sharding.errors import InputError
from sharding.frontends.stored_weights import SAME_MODEL, absent, check_is_float, check_shape, nearest
from sharding.frontends.traced_uses import traced_uses
from sharding.frontends.transformers.adapted import Adapted
from sharding.frontends.transformers.analysis.blocks import Cut, find_blocks
from sharding.frontends.transformers.analysis.causality import check_causality
from sharding.frontends.transformers.analysis.findings import Analysis, FoundRule, FoundWeight
from sharding.frontends.transformers.encoders import TEXT_DEFAULTS, USUAL_SAMPLES, max_context
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.loading.building import generates
from sharding.frontends.transformers.loading.recipes import Recipe, Views
from sharding.ir.graph import LayerCall, ModelGraph, Value
from sharding.ir.outline import State, StateSplit
from sharding.ir.programs import programs
from sharding.ir.stage_assignment import layers_needing
from sharding.trace.measures import chosen_experts, largest_values
from sharding.trace.ops import look_up

_SIZES = {
    "vocab": "vocab_size",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "intermediate": "intermediate_size",
    "experts": "num_local_experts",
    "expert_intermediate": "moe_intermediate_size",
}
_LARGE_TABLE = 2**16  # rows of a layer's own embedding, such as one of n-grams, that are worth a sum
_TOWERS = ("vision", "visual", "audio", "multi_modal")


def analyze(adapted: Adapted, graph: ModelGraph, views: Views) -> Analysis:
    model, decodes, theta = adapted.model, generates(adapted.model), views.theta
    if decodes:
        check_causality(graph.program)
    paths = {module: path for path, module in model.named_modules()}
    layer_paths = [paths[layer] for layer in adapted.traceable.layers]
    read = {name: value for trace in programs(graph).values() for name, value in trace.weights.items()}
    weights = tuple(_weights(adapted, read, layers_needing(graph), views, layer_paths))
    sizes = _sizes(model.config.get_text_config())
    splits = _Splits(model, graph, weights, layer_paths)
    head = next(
        (it.name for it in weights if it.name == f"{paths.get(model.get_output_embeddings())}.weight"), None
    )
    by_vocabulary = [
        FoundRule(glob.escape(it.name), 0)
        for it in weights
        if it.layer is None and len(shape := read[it.name].shape) == 2 and shape[0] == sizes.get("vocab")
    ]
    used = {key for weight in weights for key in weight.recipe.keys}
    known = {key for it in adapted.recipes.values() if isinstance(it, Recipe) for key in it.keys}
    return Analysis(
        optional=tuple(
            key for key in theta if key not in used and (key in known or library.ignores(model, key))
        ),
        uses=traced_uses(graph),
        kind="decoder" if decodes else "forward",
        layers=len(layer_paths),
        encoder=adapted.encoder,
        weights=weights,
        states=tuple(splits.states.values()),
        rules=(*by_vocabulary, *splits.generalised(splits.rules)),
        expert_rules=tuple(splits.generalised(splits.expert_rules)),
        sizes=sizes,
        chosen_experts=chosen_experts(graph.program),
        largest_values=() if decodes else largest_values(graph),
        head=head if decodes else None,
        max_context=max_context(model),
        usual_context=USUAL_SAMPLES if "input_values" in graph.inputs else None,
        minimums=dict(graph.minimums),
        refill_at=adapted.refill_at,
        input_defaults={name: value for name, value in TEXT_DEFAULTS.items() if name in graph.inputs},
        notes=tuple(
            _left_out(() if adapted.encoder else theta.keys() - used) if decodes else _headless(model)
        ),
    )


def _weights(
    adapted: Adapted,
    read: Mapping[str, Value],
    needed_at: Mapping[str, tuple[int, ...]],
    views: Views,
    layer_paths: list[str],
) -> Iterator[FoundWeight]:
    for name, value in read.items():
        recipe, readers = adapted.recipes.get(name), needed_at[name]
        if recipe is None:
            taken = {key for it in adapted.recipes.values() if isinstance(it, Recipe) for key in it.keys}
            raise absent(
                name,
                value.shape,
                "config.json",
                nearest(name, [key for key in views.theta if key not in taken]) or SAME_MODEL,
            )
        if isinstance(recipe, InputError):
            raise recipe
        tensor = views.of(recipe, name)
        check_shape(tensor, value.shape, "config.json", SAME_MODEL)
        if value.dtype.is_floating_point:
            check_is_float(tensor)
        elif str(value.dtype) != f"torch.{tensor.dtype}":
            raise InputError(
                f"`{tensor.name}` is stored as {tensor.dtype}, but the model has it as {value.dtype}",
                hint=SAME_MODEL,
            )
        layer = readers[0] if len(readers) == 1 and name.startswith(f"{layer_paths[readers[0]]}.") else None
        path, _, leaf = name.rpartition(".")
        layouts = getattr(adapted.model.get_submodule(path), "stored_as", {}).values()
        yield FoundWeight(name, recipe, readers, layer, any(leaf in parts for parts in layouts))


def _sizes(config: Any) -> dict[str, int]:
    settings = config.to_dict()  # asking the config itself fails for a size that differs between layers
    sizes = {name: settings.get(config.attribute_map.get(key, key)) for name, key in _SIZES.items()}
    known = {name: size for name, size in sizes.items() if type(size) is int and size > 0}
    if "heads" in known and "hidden" in known:
        known = {"kv_heads": known["heads"], "head_dim": known["hidden"] // known["heads"]} | known
    return {name: known[name] for name in _SIZES if name in known}


def _left_out(unused: Iterable[str]) -> Iterator[str]:
    towers = Counter(
        word for key in sorted(unused) for word in key.split(".")[:2] if any(it in word for it in _TOWERS)
    )
    if towers:
        yield f"exporting the text model, and leaving out {', '.join(f'`{tower}`' for tower in towers)}"


def _headless(model: Any) -> Iterator[str]:
    named = model.config.architectures
    if model.base_model is model and named and "For" in str(named[0]):
        yield f"exporting the encoder alone: the checkpoint does not store the head of {named[0]}"


class _Splits:
    """The rule of each weight and the split of each state, from the blocks of its layer."""

    def __init__(
        self, model: Any, graph: ModelGraph, weights: tuple[FoundWeight, ...], layer_paths: list[str]
    ) -> None:
        self._weights, self._layer_paths = {it.name: it for it in weights}, layer_paths
        self.rules: dict[str, FoundRule] = {}
        self.expert_rules: dict[str, FoundRule] = {}
        # As traced, the encoder's program shows how the keys of a cross-attention reach its result.
        traces = [*graph.programs.values(), graph]
        self.states: dict[str, State] = {it.name: it for trace in traces for it in trace.states}
        names = {value: name for it in traces for name, value in (*it.inputs.items(), *it.weights.items())}
        by_rows = [pattern for pattern, style in (model.tp_plan or {}).items() if "rowwise" in str(style)]
        find = cache(find_blocks)
        for node in (it for trace in traces for it in trace.program.nodes if isinstance(it.op, LayerCall)):
            given = [names.get(value, "") for value in node.operands]
            own = tuple(
                at
                for at, name in enumerate(given)
                if name in self._weights and self._weights[name].layer is not None
            )
            states = tuple(at for at, name in enumerate(given) if name in self.states)
            planned = tuple(
                at
                for at in own
                if any(fnmatch.fnmatch(given[at].removesuffix(".weight"), it) for it in by_rows)
            )
            for table in (it.arguments["weight"] for it in node.op.body.nodes if it.op is look_up):
                at = node.op.body.inputs.index(table) if table in node.op.body.inputs else None
                if at in own and table.dtype.is_floating_point and table.shape[0] >= _LARGE_TABLE:
                    self.rules[given[at]] = FoundRule("", 0)
            for block in find(node.op.body, own, states, planned):
                for at, cut in block.cuts.items():
                    self._add(given[at], cut, given[block.leader], block.by_expert)

    def _add(self, name: str, cut: Cut, leader: str, by_expert: bool) -> None:
        if state := self.states.get(name):
            features = state.shape[-1] if state.kind == "paged" else 1
            split = StateSplit(cut.dim - 1, leader, features, cut.parts, cut.units)
            self.states[name] = replace(state, split=state.split or split)
            return
        stacked, follow = (
            self._weights[name].by_expert,
            None if name == leader else self._within_layer(leader),
        )
        self.rules[name] = FoundRule("", cut.dim - stacked, cut.parts, cut.units, follow)
        if by_expert:
            self.expert_rules[name] = FoundRule("", "experts" if stacked else None)

    def _within_layer(self, name: str) -> str:
        layer = self._weights[name].layer
        return name if layer is None else name.removeprefix(f"{self._layer_paths[layer]}.")

    def generalised(self, rules: Mapping[str, FoundRule]) -> Iterator[FoundRule]:
        """One rule for what most layers share, and then one for each weight that this would get wrong."""
        alike: dict[str, Counter[FoundRule]] = defaultdict(Counter)
        for name, rule in rules.items():
            stem = self._layer_paths[self._weights[name].layer or 0].rpartition(".")[0]
            alike[f"{glob.escape(stem)}.*.{glob.escape(self._within_layer(name))}"][rule] += 1
        # A `*` also matches dots, so longer names come later, to win.
        common = {pattern: alike[pattern].most_common(1)[0][0] for pattern in sorted(alike, key=len)}
        yield from (replace(rule, pattern=pattern) for pattern, rule in common.items())
        for name in self._weights:
            matched = [rule for pattern, rule in common.items() if fnmatch.fnmatchcase(name, pattern)]
            wanted = rules.get(name) or self.rules.get(name)
            if (matched[-1] if matched else None) != wanted and (matched or name in rules):
                yield replace(wanted or FoundRule("", None), pattern=glob.escape(name))
