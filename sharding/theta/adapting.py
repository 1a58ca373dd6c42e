"""What an adapter changes in a checkpoint. Each of its tensors finds its weight, or is refused by name."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from sharding.errors import InputError, did_you_mean
from sharding.theta.adapter import MERGE_HINT, SETTINGS, Adapter, Module
from sharding.theta.adapter_targets import Held, Target, Targets
from sharding.theta.casting import FLOATS
from sharding.theta.dense import Tensor
from sharding.theta.merging import Change, LowRank
from sharding.theta.tree import Theta

# PEFT wraps a module's parameters in the order in which the module has them, the first innermost.
_EXPERTS_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_MAX_COMPARED = 2000  # names; looking for a similar one is slow


def changes_of(
    adapter: Adapter, theta: Theta, held: Mapping[str, Held], ties: Mapping[str, str]
) -> dict[str, Change]:
    """By key. `ties` leads from the name of each weight that is not stored to its partner's key.

    Both of a tied pair are listed if either changes. They have the same `Change` if they stay tied.
    """
    if theta.checkpoint.schemes:
        raise InputError(
            f"an adapter cannot be merged into {theta.checkpoint.location}, which is stored quantized",
            hint="give the unquantized model as the weights; `quantize` then applies after the adapter",
        )
    binder = _Binder(adapter, theta, held, ties)
    for name, tensors in adapter.saved.items():
        binder.replace(name, tensors)
    for module in adapter.modules.values():
        binder.add(module)
    return binder.with_ties()


class _Binder:
    def __init__(
        self, adapter: Adapter, theta: Theta, held: Mapping[str, Held], ties: Mapping[str, str]
    ) -> None:
        self._adapter, self._ties = adapter, ties
        self._stored = {**theta.stored, **{name: theta.stored[key] for name, key in ties.items()}}
        # A tied weight's name must not lead to its partner's key.
        held = {key: replace(it, name=None) if it.name in ties else it for key, it in held.items()}
        self._targets = Targets(self._stored, held, str(theta.config.get("model_type")))
        self._knows_layouts = any(it.inputs_first for it in held.values())
        self._changes: dict[str, Change] = defaultdict(Change)
        self._copied: set[str] = set()

    def replace(self, name: str, tensors: list[Tensor]) -> None:
        tensor, *others = tensors
        if others:
            raise self._adapter.refusal(tensor, f"and `{others[0].name}` are two tensors for one weight")
        targets = self._find(name, tensor)
        for target in targets:
            view, stored = tensor, self._stored[target.key]
            wanted = self._shape(targets)
            if target.held.converted == "transposed" and tensor.shape[1:]:
                view = view.transpose(-1, -2)
            if view.shape != wanted or tensor.dtype.name not in FLOATS:
                hint = (
                    f"if its vocabulary was resized, {MERGE_HINT}" if view.shape[1:] == wanted[1:] else None
                )
                fact = f"is {tensor.dtype}{list(tensor.shape)}, but `{name}` is {stored.dtype}{list(wanted)}"
                raise self._adapter.refusal(tensor, fact, hint)
            view = view if target.expert is None else view[target.expert]
            view = view if target.half is None else view[target.half * stored.shape[0] :][: stored.shape[0]]
            self._set(target.key, tensor, replacement=view)
            if self._adapter.copies(name):
                self._copied.add(target.key)

    def add(self, module: Module) -> None:
        tensors, adapter = dict(module.tensors), self._adapter
        if (trained := tensors.pop("tokens", None)) is not None:
            self._add_tokens(module.path, trained)
        if not tensors:
            return
        is_table, any_tensor = "table_down" in tensors, next(iter(tensors.values()))
        down, up = (tensors.pop(f"table_{role}" if is_table else role, None) for role in ("down", "up"))
        magnitude, bias = tensors.pop("magnitude", None), tensors.pop("bias", None)
        if down is None or up is None or tensors:
            raise adapter.refusal(any_tensor, "is not one of a pair of `lora_A` and `lora_B`")
        if (magnitude is not None) != adapter.settings.is_on("use_dora"):
            fact = "has no" if magnitude is None else "has a"
            raise adapter.refusal(down, f"{fact} `lora_magnitude_vector`, against `use_dora` in {SETTINGS}")
        parameter = self._parameter(module, down)
        name = f"{module.path}.{parameter or 'weight'}"
        targets = self._find(name, down)
        shape = self._shape(targets)
        experts = shape[0] if len(shape) == 3 else 1
        transposed = self._lies_transposed(down, up, shape, targets[0].held, is_table, bool(parameter))
        if magnitude is not None and (magnitude.shape != up.shape[:1] or len(shape) == 3):
            raise adapter.refusal(
                magnitude, f"has shape {list(magnitude.shape)}, which does not fit `{name}`"
            )
        scaling = adapter.scaling(name if parameter else module.path, down.shape[0] // experts, down)
        whole = LowRank(down, up, scaling, transposed, experts, magnitude=magnitude)
        for target in targets:
            first_row = (target.half or 0) * self._stored[target.key].shape[0]
            self._set(
                target.key, down, low_rank=replace(whole, expert=target.expert or 0, first_row=first_row)
            )
        if bias is not None:
            key = self._find(f"{module.path}.bias", bias)[0].key
            if bias.shape != self._stored[key].shape:
                raise adapter.refusal(bias, f"has shape {list(bias.shape)}, which is not that of `{key}`")
            self._set(key, bias, added=(bias, scaling))

    def with_ties(self) -> dict[str, Change]:
        """A tensor that is loaded into the model reaches both of a pair. LoRA and copies reach only one."""
        changes = dict(self._changes)
        for name, key in self._ties.items():
            if name not in changes and key not in changes:
                continue
            pair = {it: changes.get(it, Change()) for it in (key, name)}
            if self._adapter.settings.is_on("ensure_weight_tying") and pair[key] != Change():
                changes[name] = pair[key]
                continue
            loaded = (it.replacement for own, it in pair.items() if own not in self._copied)
            shared = next((it for it in loaded if it is not None), None)
            for own, change in pair.items():
                if own not in self._copied:
                    change = replace(change, replacement=shared, rows=pair[key].rows or pair[name].rows)
                changes[own] = change
        return changes

    def _find(self, name: str, tensor: Tensor) -> list[Target]:
        targets = self._targets.find(name)
        if not targets:
            near = did_you_mean(name, self._targets.names[:_MAX_COMPARED])
            hint = f"check that it was trained on this model{f'; {near}' if near else ''}"
            raise self._adapter.refusal(tensor, f"is for `{name}`, and the model has no such weight", hint)
        for target in targets:
            if target.held.converted == "permuted":
                fact = f"is for `{target.key}`, whose rows are stored in another order than transformers has"
                raise self._adapter.refusal(tensor, fact, "give a checkpoint that transformers has saved")
            if self._stored[target.key].dtype.name not in FLOATS:
                raise self._adapter.refusal(tensor, f"is for `{target.key}`, which holds no floats")
        return targets

    def _shape(self, targets: list[Target]) -> tuple[int, ...]:
        """Of the weight that they make together."""
        shape, halves = self._stored[targets[0].key].shape, 1 if targets[0].half is None else 2
        if targets[0].expert is None:
            return shape
        return (len(targets) // halves, shape[0] * halves, *shape[1:])

    def _parameter(self, module: Module, down: Tensor) -> str | None:
        """The one that `target_parameters` wraps at this depth; None for a module's own LoRA."""
        listed = self._adapter.settings.read("target_parameters", list[str] | None, "a list of names") or ()
        leaves = {
            leaf
            for target in listed
            if f".{module.path}.{(leaf := target.rpartition('.')[2])}".endswith(f".{target}")
            and self._targets.find(f"{module.path}.{leaf}")
        }
        ordered = [it for it in reversed(_EXPERTS_ORDER) if it in leaves] if len(leaves) > 1 else list(leaves)
        if len(ordered) < len(leaves) or module.depth >= max(1, len(ordered)):
            fact = f"could be for any of the parameters of `{module.path}`"
            raise self._adapter.refusal(down, fact, MERGE_HINT)
        return ordered[module.depth] if ordered else None

    def _lies_transposed(
        self, down: Tensor, up: Tensor, shape: tuple[int, ...], held: Held, is_table: bool, is_parameter: bool
    ) -> bool:
        """The shapes tell, unless the weight is square."""
        if len(shape) == 3:
            usual = held.inputs_first or self._adapter.swaps_experts
        elif is_table or is_parameter:
            usual = is_table or held.converted == "transposed"
        else:
            usual = (
                held.inputs_first if self._knows_layouts else self._adapter.settings.is_on("fan_in_fan_out")
            )
        is_pair = len(down.shape) == len(up.shape) == 2 and down.shape[0] == up.shape[1]
        if is_pair and len(shape) in (2, 3) and not (len(shape) == 3 and down.shape[0] % shape[0]):
            for transposed in (usual,) if is_table else (usual, not usual):
                if shape[-2:] == (up.shape[0], down.shape[1])[:: -1 if transposed else 1]:
                    return transposed
        fact = f"is {list(down.shape)} and its partner {list(up.shape)}, but their weight is {list(shape)}"
        raise self._adapter.refusal(down, fact)

    def _add_tokens(self, path: str, trained: Tensor) -> None:
        settings, key = self._adapter.settings, self._find(f"{path}.weight", trained)[0].key
        listed = settings.read("trainable_token_indices", list[int] | dict[str, list[int]], "token ids")
        if isinstance(listed, dict):
            listed = next((ids for ending, ids in listed.items() if path.endswith(ending)), [])
        rows, *width = self._stored[key].shape
        if trained.shape != (len(listed), *width) or not all(0 <= it < rows for it in listed):
            fact = f"does not fit `trainable_token_indices` and the {rows} rows of `{key}`"
            raise self._adapter.refusal(trained, fact, f"if its vocabulary was resized, {MERGE_HINT}")
        self._set(key, trained, rows=(tuple(listed), trained))

    def _set(self, key: str, tensor: Tensor, **given: object) -> None:
        for name, value in given.items():
            if getattr(self._changes[key], name) is not None:
                raise self._adapter.refusal(tensor, f"is the second of its kind for `{key}`")
            setattr(self._changes[key], name, value)
