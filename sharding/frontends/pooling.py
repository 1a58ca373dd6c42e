"""A sentence-transformers folder: how it makes one embedding of an encoder's last hidden state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from sharding.errors import InputError
from sharding.ir.outline import Outline
from sharding.theta import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    Forward = Callable[[dict[str, Tensor]], dict[str, Tensor]]

_MODULES = "modules.json"
# In the order in which their results are joined.
_MODE_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class _Step:
    type: str
    path: str = ""


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]  # none if the folder has a step that is not implemented
    normalizes: bool
    files: tuple[str, ...]
    note: str = ""

    def added_to(self, outline: Outline) -> Outline:
        notes = (*outline.notes, self.note) if self.note else outline.notes
        identity = outline.identity and outline.identity + repr(self)
        return replace(outline, side_files=(*outline.side_files, *self.files), notes=notes, identity=identity)

    def after(self, forward: Forward) -> Forward:
        """`forward`, with `embeddings` among its results."""
        import torch

        def pooled(given: dict[str, Tensor]) -> dict[str, Tensor]:
            results = forward(given)
            hidden, kept = results["last_hidden_state"], given["attention_mask"][..., None].float()
            vectors = torch.cat([_pool(mode, hidden, kept) for mode in self.modes], -1)
            if self.normalizes:
                vectors = vectors * (vectors * vectors).sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()
            return results | {"embeddings": vectors}

        return pooled if self.modes else forward


def read_pooling(checkpoint: Checkpoint) -> Pooling | None:
    if (listed := checkpoint.settings_in(_MODULES)) is None:
        return None
    try:
        steps = msgspec.convert(listed, list[_Step])
        kinds = [step.type.rpartition(".")[2] for step in steps]
        if kinds[1:] not in (["Pooling"], ["Pooling", "Normalize"]):
            note = f"leaving out `embeddings`: of the steps {', '.join(kinds[1:])} in {_MODULES}, "
            return Pooling((), False, (_MODULES,), note + "only Pooling and then Normalize are implemented")
        file = f"{steps[1].path}/config.json"
        if (found := checkpoint.settings_in(file)) is None:
            return Pooling((), False, (_MODULES,), f"leaving out `embeddings`: there is no {file}")
        settings = msgspec.convert(found, dict[str, object])
        named = msgspec.convert(settings.get("pooling_mode", []), str | list[str])
    except msgspec.ValidationError as error:
        hint = "restore the files that sentence-transformers wrote"
        raise InputError(f"cannot read the pooling of {checkpoint.location}: {error}", hint=hint) from None
    flagged = [
        mode for mode, flag in _MODE_FLAGS.items() if settings.get(f"pooling_mode_{flag}", mode == "mean")
    ]
    modes = [named] if isinstance(named, str) else named or flagged
    if unknown := set(modes).difference(_MODE_FLAGS):
        return Pooling(
            (),
            False,
            (_MODULES, file),
            f"leaving out `embeddings`: pooling by `{min(unknown)}` is not implemented",
        )
    return Pooling(tuple(modes), "Normalize" in kinds, (_MODULES, file))


def _pool(mode: str, hidden: Tensor, kept: Tensor) -> Tensor:
    """`kept` is [batch, context, 1], and 0 for padding on either side."""
    import torch

    if mode == "max":
        return torch.where(kept > 0, hidden, -1e9).amax(1)
    ordinals = torch.arange(1, hidden.shape[1] + 1, dtype=torch.int32)[:, None].float()
    if mode in ("cls", "lasttoken"):
        order = kept * (ordinals if mode == "lasttoken" else 1 / ordinals)
        return torch.where(order == order.amax(1, keepdim=True), hidden, 0).sum(1)
    shares = kept * ordinals if mode == "weightedmean" else kept
    total = shares.sum(1).clamp(min=1e-9)
    return (hidden * shares).sum(1) * (total.rsqrt() if mode == "mean_sqrt_len_tokens" else 1 / total)
