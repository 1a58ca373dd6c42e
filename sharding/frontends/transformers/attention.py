"""shardc's attention behind transformers' interface. It is given only a step's own keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from sharding.frontends.transformers import library
from sharding.frontends.transformers.step import current_step, state_for, unsupported
from sharding.ir.paging import PAGE_SIZE
from sharding.trace.declared_state import Need
from sharding.trace.ops import paged_attention, write_cache
from sharding.trace.torch_private import without_modes

# Eager attention reads none of these. It takes its window from the mask, and so does this one.
_WITHOUT_EFFECT = {
    *("sliding_window", "position_ids", "use_cache", "cache", "cache_position", "is_causal", "return_dict"),
    *(
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "logits_to_keep",
        "position_embeddings",
    ),
}


@dataclass(frozen=True)
class Mask:
    """A causal mask that is described, and never built."""

    window: int = 0
    chunk: int = 0

    def to(self, *_: object, **__: object) -> Self:
        return self

    def _as_tensor(self, *_: object, **__: object) -> NoReturn:
        raise unsupported("it computes with the attention mask itself")

    __getitem__ = __add__ = __radd__ = __lt__ = __invert__ = size = _as_tensor
    dtype = shape = property(_as_tensor)


def describe_mask(mask_function: Callable[..., Any], **_: object) -> Mask:
    parts = dict(library.mask_parts(mask_function))
    window = parts.pop("sliding_window_overlay", {}).get("sliding_window", 0)
    chunk = parts.pop("chunked_overlay", {}).get("chunk_size", 0)
    if others := parts.keys() ^ {"causal_mask_function"}:
        raise unsupported(
            f"its attention mask is made by `{max(others, key=parts.__contains__)}`, which is not implemented"
        )
    return Mask(window, chunk)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, width], and gives [batch, length, heads, width]."""
    if unknown := sorted(
        name for name, it in others.items() if it is not None and name not in _WITHOUT_EFFECT
    ):
        raise unsupported(f"its attention takes `{unknown[0]}`, which is not implemented")
    if not isinstance(attention_mask, Mask):
        raise unsupported("its attention has a mask of its own, or none")
    if dropout:
        raise unsupported("its attention takes `dropout`, which gives random numbers")
    step, scale = current_step.get(), query.shape[-1] ** -0.5 if scaling is None else scaling
    queries, keys, values = (it.transpose(1, 2) for it in (query, key, value))
    if scale_queries := getattr(module, "scale_queries", None):
        queries = scale_queries(queries, step.positions(queries.shape[1]))
    bias_of = getattr(module, "key_bias", lambda positions: None)
    key_bias = bias_of(torch.arange(step.page_table.shape[1] * PAGE_SIZE, dtype=torch.int32))

    def over_cache(queries: Tensor, planes: list[Tensor], value_start: int, value_width: int) -> Tensor:
        heads, (kv_heads, width) = queries.shape[2], planes[0].shape[2:]
        shared = _shared_as(module)
        window, shape = (
            attention_mask.window or attention_mask.chunk,
            (len(planes), kv_heads, PAGE_SIZE, width),
        )
        table = step.window_table if window and step.window_table is not None else step.page_table
        cache = state_for(
            Need(
                shared or "cache",
                "paged",
                shape,
                step.cache_dtype,
                bool(shared),
                window,
                table is step.window_table,
            )
        )
        rows, written = (step.start, step.count, table), [it.to(step.dtype) for it in planes]
        cache = write_cache(cache, written[0], written[1] if written[1:] else None, *rows)
        with without_modes():
            kv_head_of = torch.arange(heads, dtype=torch.int32) // (heads // kv_heads)
        scoring = (float(scale), attention_mask.window, attention_mask.chunk, float(softcap or 0))
        extras = (None if s_aux is None else s_aux.float().reshape(heads), key_bias)
        settings: tuple[Any, ...] = (*rows, kv_head_of, *scoring, value_start, value_width, *extras)
        return paged_attention(queries, cache, *settings)

    if isinstance(module, KeepsLatent):
        return module.attend_to_latent(queries, keys, values, over_cache), None
    widths = keys.shape[-1], values.shape[-1]
    if widths[0] == widths[1]:
        return over_cache(queries, [keys, values], 0, widths[1]).to(value.dtype), None
    return over_cache(queries, [torch.cat([keys.to(values.dtype), values], -1)], *widths).to(
        value.dtype
    ), None


def _shared_as(module: Any) -> str | None:
    """The last layer of a type that makes keys leaves them for the later ones, which write them again."""
    shares = getattr(module, "is_kv_shared_layer", False) or getattr(module, "store_full_length_kv", False)
    return f"shared.{module.layer_type}.cache" if shares else None


class KeepsAllTokens:
    """A model with shared caches would drop all but the batch's last tokens before the layers that share."""

    @staticmethod
    def fits(module: Any) -> bool:
        return hasattr(module, "_maybe_slice_kv_shared_inputs")

    def _maybe_slice_kv_shared_inputs(self, *inputs: object, **_: object) -> tuple[object, ...]:
        return inputs[:-1]  # the last is `logits_to_keep`


class KeepsLatent:
    """Latent attention that never expands its cache: `kv_b_proj` goes to the queries and the results."""

    kv_b_proj: Any
    qk_nope_head_dim: int

    @staticmethod
    def fits(module: Any) -> bool:
        has_parts = all(hasattr(module, name) for name in ("expand_kv", "kv_b_proj", "qk_nope_head_dim"))
        return has_parts and module.kv_b_proj.bias is None

    def expand_kv(self, latent: Tensor, rotary_keys: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rotary_keys

    def attend_to_latent(
        self, queries: Tensor, latent: Tensor, rotary_keys: Tensor, over_cache: Callable[..., Tensor]
    ) -> Tensor:
        plain, rank = self.qk_nope_head_dim, latent.shape[-1]
        by_head = self.kv_b_proj.weight.view(queries.shape[2], -1, rank)
        asked = torch.cat([_by_head(queries[..., :plain], by_head[:, :plain]), queries[..., plain:]], -1)
        mixed = over_cache(asked, [torch.cat([latent, rotary_keys.to(latent.dtype)], -1)], 0, rank)
        return _by_head(mixed, by_head[:, plain:].transpose(1, 2))


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """x [batch, length, heads, inputs] by matrices [heads, inputs, outputs]."""
    products = x.flatten(0, 1).transpose(0, 1) @ matrices.to(x.dtype)
    return products.transpose(0, 1).reshape(*x.shape[:-1], matrices.shape[-1])
