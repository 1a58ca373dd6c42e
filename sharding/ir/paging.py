"""How a model's state is shared out among the rows of a batch."""

from collections.abc import Mapping
from typing import NamedTuple

PAGE_SIZE = 16  # tokens
# The names of a state's first dimension, whose size the host chooses.
PAGES, SLOTS, WINDOW_PAGES, SOURCE_PAGES = POOLS = "pages", "slots", "window_pages", "source_pages"
CHUNK_TOKENS = 256  # in one call of `prefill`, over all its rows; this bounds the activations' memory
SHORTEST_CHUNK = 64  # below this, a call spends its time on reading the weights
PROMPT_TOKENS = 512  # of the prompts that estimates and `bench` take
_CHUNKS_A_STAGE = 4  # while a pipeline fills and empties, some stages are idle


class PoolSizes(NamedTuple):
    """How large the host makes the first dimension of each kind of state."""

    pages: int = 0
    slots: int = 0
    window_pages: int = 0
    source_pages: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def ring_pages(window: int) -> int:
    """So many pages, used in turn, hold a row's window for every token of a chunk."""
    return pages_for(window + CHUNK_TOKENS) + 1


def chunk_tokens(tokens: int, depth: int) -> int:
    """How many of so many prompt tokens a call should take, in a pipeline of this depth."""
    even = tokens // (_CHUNKS_A_STAGE * depth)
    return (
        CHUNK_TOKENS if depth == 1 else min(CHUNK_TOKENS, max(SHORTEST_CHUNK, (1 << even.bit_length()) // 2))
    )


def estimated_load(context: int, batch: int, cache_tokens: int) -> tuple[int, int]:
    """The tokens of a prompt and the rows of a full batch, with room to answer."""
    prompt = max(1, min(PROMPT_TOKENS, context // 2, cache_tokens // 2))
    return prompt, max(1, min(batch, cache_tokens // (2 * prompt)))


def pool_pages(limits: Mapping[str, int]) -> int:
    return (
        pages_for(limits["tokens"]) if "tokens" in limits else limits["batch"] * pages_for(limits["context"])
    )
