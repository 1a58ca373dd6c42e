"""How a model's state, and the tokens of a step, are shared out among sequences."""

from collections.abc import Mapping
from typing import NamedTuple

from sharding.theta.placement import Placement, Split

PAGE_SIZE = 16  # tokens
# The names of a state's first dimension, whose size the host chooses.
PAGES, SLOTS, WINDOW_PAGES, SOURCE_PAGES = POOLS = "pages", "slots", "window_pages", "source_pages"
HEADS_DIM, TOKENS_DIM = (
    2,
    3,
)  # of a cache [pages, planes, kv_heads, tokens, width]; queries have heads there too
LOG_COLUMNS = 8  # after the values of a partial attention; the first is used, and the rest keep rows aligned
CHUNK_TOKENS = 256  # of a prompt, for which each row has room among the pages of its sliding windows
CPU_STEP, GPU_STEP = 256, 2048  # the default `limits.step`: more tokens make such a device no faster
CPU_STEP_WITH_EXPERTS = 1024  # since each expert gets only a few of them
SCORED_TOKENS = 64  # of a prompt, whose logits a step holds at once
SHORTEST_CHUNK = 64  # below this, a step spends its time on reading the weights
PROMPT_TOKENS = 512  # of the prompts that estimates and `bench` take, unless the context is long
_CHUNKS_A_STAGE = 4  # while a pipeline fills and empties, some stages are idle


class PoolSizes(NamedTuple):
    """How large the host makes the first dimension of each kind of state."""

    pages: int = 0
    slots: int = 0
    window_pages: int = 0
    source_pages: int = 0


def is_by_tokens(cache: Placement) -> bool:
    """Of a paged state."""
    return isinstance(cache, Split) and cache.dim == TOKENS_DIM


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def ring_pages(window: int) -> int:
    """So many pages hold a row's window for every token of a chunk."""
    return pages_for(window + CHUNK_TOKENS) + 1


def window_pool(window: int, pages: int, batch: int, snapshots: int) -> int:
    """The pages of layers that keep only their window: for the rows that run, and for snapshots."""
    return min(pages, batch * ring_pages(window) + snapshots * pages_for(window))


def chunk_tokens(tokens: int, depth: int, step: int) -> int:
    """How many of so many prompt tokens a step should take, in a pipeline of this depth."""
    even = tokens // (_CHUNKS_A_STAGE * depth)
    return step if depth == 1 else min(step, max(SHORTEST_CHUNK, (1 << even.bit_length()) // 2))


def estimated_load(context: int, batch: int, cache_tokens: int, prompt: int | None = None) -> tuple[int, int]:
    """The tokens of a prompt and the rows of a full batch, with room to answer."""
    longest = min(context, cache_tokens)
    prompt = max(
        1, min(prompt, longest - 2) if prompt else min(max(PROMPT_TOKENS, context // 4), longest // 2)
    )
    return prompt, max(1, min(batch, cache_tokens // min(context, prompt + min(prompt, PROMPT_TOKENS))))


def pool_pages(limits: Mapping[str, int]) -> int:
    return (
        pages_for(limits["tokens"]) if "tokens" in limits else limits["batch"] * pages_for(limits["context"])
    )
