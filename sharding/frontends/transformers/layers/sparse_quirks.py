"""The quirks of models with sparse attention or n-gram embeddings. `quirks.py` lists them by class."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sharding.frontends.transformers.layers.attention import (
    Mask,
    attend,
    attend_to_entries,
    joined,
    windowed_cache,
)
from sharding.frontends.transformers.layers.indexed import Entries, groups_of, tokens_of, up_to_the_query
from sharding.frontends.transformers.layers.quirk import Quirk, split_heads
from sharding.frontends.transformers.layers.recurrent import earlier_tokens
from sharding.frontends.transformers.layers.step import current_step
from sharding.trace.ops import write_cache


class MiniMaxAttention(Quirk):
    """Its indexer takes the best blocks for each KV head, with arithmetic on the mask."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Mask,
        **_: object,
    ) -> tuple[Tensor, None]:
        def rotated(part: Any) -> Any:
            queries, keys = (
                norm(split_heads(linear(hidden_states), part.head_dim))
                for norm, linear in ((part.q_norm, part.q_proj), (part.k_norm, part.k_proj))
            )
            return self.beside("apply_rotary_pos_emb")(
                queries, keys, *(it[..., : part.head_dim] for it in position_embeddings)
            )

        indices = None
        if (indexer := self.indexer) is not None:
            queries, keys = rotated(indexer)
            sizes = indexer.topk_blocks, indexer.block_size, indexer.local_blocks
            indices = tokens_of(
                Entries(keys[:, 0]).choose(queries.transpose(1, 2), None, *sizes), indexer.block_size
            )
        values = split_heads(self.v_proj(hidden_states), self.head_dim)
        queries, keys = rotated(self)
        mixed = attend(self, queries, keys, values, attention_mask, scaling=self.scaling, indices=indices)[0]
        return self.o_proj(mixed.flatten(2)), None


def _compress(
    kv: Tensor, gate: Tensor, position_bias: Tensor, *_: object, overlap_groups: int = 0, **__: object
) -> tuple[Any, ...]:
    """Each group's tokens, weighted by a softmax of their gates. With overlap, a token has two halves: the
    first counts toward the next group, and the second toward its own.
    """
    size = len(position_bias)
    groups, positions = groups_of(torch.cat([kv, gate], -1), size, overlap_groups)
    values, gates = groups.unflatten(2, (-1, size)).chunk(2, -1)
    gates = gates + position_bias
    if overlap_groups:
        half = values.shape[-1] // 2
        values = torch.cat([values[:, :, 0, :, :half], values[:, :, 1, :, half:]], 2)
        before = torch.where(positions[..., None, None] > 0, gates[:, :, 0, :, :half], -torch.inf)
        gates = torch.cat([before, gates[:, :, 1, :, half:]], 2)
    shares = gates.reshape(*values.shape[:2], -1, values.shape[-1]).float().softmax(2).to(kv.dtype)
    return (values.reshape(shares.shape) * shares).sum(2), positions, None, None


class DeepseekV4Attention(Quirk):
    """It joins its window's keys and its compressed ones into one tensor, and their masks too."""

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, position_ids: Tensor, **_: object
    ) -> tuple[Tensor, None]:
        rotate, (cos, sin) = self.beside("apply_rotary_pos_emb"), position_embeddings[self.rope_layer_type]
        low_rank, step = self.q_a_norm(self.q_a_proj(hidden_states)), current_step.get()
        queries = rotate(
            self.q_b_norm(split_heads(self.q_b_proj(low_rank), self.head_dim)), cos, sin
        ).transpose(1, 2)
        latent = rotate(self.kv_norm(self.kv_proj(hidden_states))[:, None], cos, sin).transpose(1, 2)
        cache, rows = windowed_cache("cache", 1, latent, self.sliding_window)
        window = up_to_the_query(
            step.batch.positions[None, :, None] - torch.arange(self.sliding_window, dtype=torch.int32)
        )
        cache = write_cache(cache, latent.to(step.dtype), None, *rows)
        parts = [attend_to_entries(queries, cache, rows, window, self.scaling)]
        if (compressor := self.compressor) is not None:
            linear = (it(hidden_states) for it in (compressor.kv_proj, compressor.gate_proj))
            pooled, positions, *_rest = _compress(
                *linear, compressor.position_bias, overlap_groups=compressor.overlap_groups
            )
            pooled = compressor.kv_norm(pooled)
            turns = compressor.rotary_emb(pooled, position_ids=positions, layer_type="compress")
            entries, chosen = Entries(rotate(pooled[:, None], *turns)[:, 0], compressor.compress_rate), None
            if compressor.indexer is not None:
                chosen = compressor.indexer(hidden_states, low_rank, position_ids, Mask())
            cache = entries.stored(
                "compressed", budget=0 if chosen is None else chosen.shape[-1] * entries.group
            )
            parts.append(
                attend_to_entries(queries, cache, step.batch.rows(), chosen, self.scaling, entries.group)
            )
        mixed = rotate(joined(parts, self.sinks), cos, -sin, unsqueeze_dim=2)
        return self.o_b_proj(
            self.o_a_proj(mixed.reshape(*mixed.shape[:2], self.config.o_groups, -1)).flatten(2)
        ), None


class MistralLarge4Attention(Quirk):
    """Its layers share a cache by the number of the layer that fills it, and not by their type."""

    def adapt(self: Any, config: Any) -> None:
        if self.is_kv_shared_layer or self.store_full_length_kv:
            self.layer_type = f"layer{config.kv_source_layers[self.layer_idx]}"


class NGramEmbedding(Quirk):
    """It finds each token's predecessors by their places in one whole row."""

    def forward(self: Any, input_ids: Tensor, *_: object, **__: object) -> Tensor:
        hashed, has_ended, numbers = input_ids.long() * self.layer_multipliers[0], None, []
        for back, token in enumerate(earlier_tokens(input_ids, self.ngram_size - 1), start=1):
            ends = (token < 0) | (token == self.eos_token_id)  # no n-gram reaches past the end of a text
            has_ended = ends if has_ended is None else has_ended | ends
            hashed = hashed ^ torch.where(has_ended, self.eos_token_id, token) * self.layer_multipliers[back]
            heads = slice((back - 1) * self.heads_per_ngram, back * self.heads_per_ngram)
            numbers.append(
                hashed[..., None] % self.ngram_heads_vocab_sizes[heads] + self.ngram_heads_offsets[heads]
            )
        embedded: Tensor = self.ngram_embedding(torch.cat(numbers, -1)).flatten(-2)
        return embedded


DEEPSEEK_V4_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "compress_kv": _compress,
    # Its budget counts groups, and so do its indices.
    "select_compression_indices": lambda scores, attention_mask, budget, **_: scores.best(budget),
}
