"""shardc's attention behind transformers' interface. It is given only a step's own keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from sharding.frontends.transformers.layers.step import Step, current_step, state_for, unsupported
from sharding.frontends.transformers.loading import library
from sharding.ir.batch import Rows
from sharding.ir.paging import PAGE_SIZE, PAGES, SOURCE_PAGES, WINDOW_PAGES
from sharding.trace.declared_state import Need
from sharding.trace.ops import indexed_attention, paged_attention, write_cache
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
    """A mask that is described, and never built."""

    window: int = 0
    chunk: int = 0
    is_causal: bool = True

    def to(self, *_: object, **__: object) -> Self:
        return self

    def _as_tensor(self, *_: object, **__: object) -> NoReturn:
        raise unsupported("it computes with the attention mask itself")

    __getitem__ = __add__ = __radd__ = __lt__ = __invert__ = size = _as_tensor
    dtype = shape = property(_as_tensor)


class ByDistance(NamedTuple):
    """A position bias as `paged_attention` takes it."""

    table: Tensor | None


def describe_mask(mask_function: Callable[..., Any], **_: object) -> Mask:
    parts = dict(library.mask_parts(mask_function))
    if list(parts) == ["bidirectional_mask_function"] and current_step.get().source:
        return Mask(is_causal=False)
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
    position_bias: object = None,
    indices: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, step, width], and gives [1, step, heads, width]."""
    if unknown := sorted(
        name for name, it in others.items() if it is not None and name not in _WITHOUT_EFFECT
    ):
        raise unsupported(f"its attention takes `{unknown[0]}`, which is not implemented")
    if position_bias is not None and not isinstance(position_bias, ByDistance):
        raise unsupported("its attention takes `position_bias`, which is not implemented")
    if dropout:
        raise unsupported("its attention takes `dropout`, which gives random numbers")
    step, scale = current_step.get(), query.shape[-1] ** -0.5 if scaling is None else scaling
    if (
        attention_mask is None
        and step.source
        and not getattr(module, "is_causal", others.get("is_causal", True))
    ):
        attention_mask = Mask(is_causal=False)
    if not isinstance(attention_mask, Mask):
        raise unsupported("its attention has a mask of its own, or none")
    queries, keys, values = (it.transpose(1, 2) for it in (query, key, value))
    sinks = None if s_aux is None else s_aux.float().reshape(queries.shape[2])
    by_distance = position_bias.table if position_bias else None
    if not attention_mask.is_causal:
        scoring = (float(scale), 0, 0, float(softcap or 0), 0, values.shape[-1], sinks, None, by_distance)
        return _over_source(step, queries, keys, values, scoring).to(value.dtype), None
    if step.phase == "encoding":
        raise unsupported("its encoder's attention is causal")
    if step.phase == "remembering":
        return queries, None  # nothing reads it
    if scale_queries := getattr(module, "scale_queries", None):
        queries = scale_queries(queries, step.positions())
    bias_of = getattr(module, "key_bias", lambda positions: None)
    key_bias = bias_of(torch.arange(step.batch.page_table.shape[1] * PAGE_SIZE, dtype=torch.int32))

    sees_whole_images = step.whole_images == "always" or (
        step.whole_images == "in windows" and attention_mask.window
    )

    def over_cache(queries: Tensor, planes: list[Tensor], value_start: int, value_width: int) -> Tensor:
        window, budget = (
            attention_mask.window or attention_mask.chunk,
            0 if indices is None else indices.shape[-1],
        )
        shared, batch, written = _shared_as(module), step.batch, [it.to(step.dtype) for it in planes]
        cache, rows = windowed_cache(
            shared or "cache", len(planes), planes[0], window, is_shared=bool(shared), budget=budget
        )
        cache = write_cache(cache, written[0], written[1] if written[1:] else None, *rows)
        if indices is not None:
            if window or softcap or key_bias is not None or by_distance is not None or sees_whole_images:
                raise unsupported(
                    "its sparse attention also has a window or a bias, which is not implemented"
                )
            part = attend_to_entries(queries, cache, rows, indices, scale, values=(value_start, value_width))
            return joined([part], sinks)
        scoring = (float(scale), attention_mask.window, attention_mask.chunk, float(softcap or 0))
        last_seen = None
        if sees_whole_images and batch.image_ends is not None:
            last_seen = torch.maximum(batch.positions, batch.image_ends - 1)[None]
        extras = (value_start, value_width, sinks, key_bias, by_distance, last_seen)
        settings: tuple[Any, ...] = (*rows, _kv_head_of(queries, cache), *scoring, *extras)
        return paged_attention(queries, cache, *settings)

    if isinstance(module, KeepsLatent):
        return module.attend_to_latent(queries, keys, values, over_cache), None
    widths = keys.shape[-1], values.shape[-1]
    if widths[0] == widths[1]:
        return over_cache(queries, [keys, values], 0, widths[1]).to(value.dtype), None
    return over_cache(queries, [torch.cat([keys.to(values.dtype), values], -1)], *widths).to(
        value.dtype
    ), None


def windowed_cache(
    label: str, planes: int, keys: Tensor, window: int, **others: Any
) -> tuple[Tensor, Rows[Tensor]]:
    """A cache for such keys, which keeps only the window if the config asks for that, and its rows."""
    step, (kv_heads, width) = current_step.get(), keys.shape[2:]
    pool = WINDOW_PAGES if window and step.batch.window_table is not None else PAGES
    need = Need(
        label,
        "paged",
        (planes, kv_heads, PAGE_SIZE, width),
        step.cache_dtype,
        window=window,
        pool=pool,
        **others,
    )
    return state_for(need), step.batch.rows(windowed=bool(window))


def attend_to_entries(
    queries: Tensor,
    cache: Tensor,
    rows: Rows[Tensor],
    chosen: Tensor | None,
    scale: float,
    group: int = 1,
    values: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """`indexed_attention`. Unless `values` gives their start and width, they are the keys themselves."""
    by_head = chosen[:, :, None] if chosen is not None and chosen.dim() == 3 else chosen
    start, width = values or (0, cache.shape[-1])
    return indexed_attention(
        queries,
        cache,
        *rows,
        _kv_head_of(queries, cache),
        queries.shape[2] // cache.shape[2],
        by_head,
        group,
        float(scale),
        start,
        width,
    )


def joined(parts: Sequence[tuple[Tensor, Tensor]], sinks: Tensor | None) -> Tensor:
    """One softmax over the keys of several attentions, and over each head's sink."""
    if sinks is None and len(parts) == 1:
        return parts[0][0]
    logs = [*(log for _, log in parts), *(() if sinks is None else [sinks.float()[:, None]])]
    peak = reduce(torch.maximum, logs)
    weights = [(it - peak).exp() for it in logs]
    total = reduce(add, (mixed.float() * weight for (mixed, _), weight in zip(parts, weights, strict=False)))
    result: Tensor = (total / reduce(add, weights)).to(parts[0][0].dtype)
    return result


def _kv_head_of(queries: Tensor, cache: Tensor) -> Tensor:
    heads, kv_heads = queries.shape[2], cache.shape[2]
    with without_modes():
        return torch.arange(heads, dtype=torch.int32) // (heads // kv_heads)


def _over_source(
    step: Step, queries: Tensor, keys: Tensor, values: Tensor, scoring: tuple[Any, ...]
) -> Tensor:
    """An encoder's layers use one cache in turn. Each cross-attention has its own, which `encode` fills."""
    source, is_encoders, shape = (
        step.source,
        step.phase == "encoding",
        (2, keys.shape[2], PAGE_SIZE, keys.shape[3]),
    )
    if source is None or values.shape[2:] != keys.shape[2:]:
        raise unsupported("its attention is not causal")
    label = "encoder.cache" if is_encoders else "source"
    cache = state_for(Need(label, "paged", shape, is_shared=is_encoders, pool=SOURCE_PAGES))
    if step.phase == "decoding":
        rows = Rows(step.batch.offsets, source.count * 0, step.batch.count, source.table)
    else:
        rows = source.rows()
        cache = write_cache(cache, keys.to(step.dtype), values.to(step.dtype), *rows)
    settings: tuple[Any, ...] = (*rows, _kv_head_of(queries, cache), *scoring, source.count - 1)
    return paged_attention(queries, cache, *settings)


def _shared_as(module: Any) -> str | None:
    """The last layer of a type that makes keys leaves them for the later ones, which write them again."""
    shares = getattr(module, "is_kv_shared_layer", False) or getattr(module, "store_full_length_kv", False)
    return f"shared.{module.layer_type}.cache" if shares and hasattr(module, "layer_type") else None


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
    """x [1, step, heads, inputs] by matrices [heads, inputs, outputs]."""
    products = x.flatten(0, 1).transpose(0, 1) @ matrices.to(x.dtype)
    return products.transpose(0, 1).reshape(*x.shape[:-1], matrices.shape[-1])
