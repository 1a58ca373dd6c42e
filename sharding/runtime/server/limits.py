"""What one request may cost. Each limit is checked before the work that it bounds, and is in the manual."""

from collections.abc import Sequence

import numpy as np

from sharding.runtime.engine.capacity import TooLong
from sharding.runtime.server.failures import Refusal

MAX_BODY_BYTES, MAX_SOUND_BYTES = 16 * 2**20, 128 * 2**20
MAX_VALUES, MAX_KEYS, MAX_CONTAINERS, MAX_DEPTH = 1_200_000, 300_000, 100_000, 100  # of a body's JSON
MAX_MESSAGES, MAX_ITEMS = 4096, 16_384  # the second of a response's input, or of all messages' blocks
MAX_PROMPT_CHARACTERS, CHARACTERS_PER_TOKEN = 2**20, 8  # or so many for each token of a longer context
PROMPTS_AT_LIMIT = 4  # all texts of a request together may be so many times as long as one
MAX_TOKENS = 2**22  # over all choices: of their prompts, and of their answers
MAX_LOGPROBS = 2**21
MAX_SCHEMA_BYTES, MAX_PROPERTIES = 2**19, 1000

_SCANNED_BYTES = 2**18  # at a time, so that the scan needs little memory and other threads get their turn


def check_limit(count: int, limit: int, what: str, way_out: str, param: str | None = None) -> None:
    if count > limit:
        raise Refusal(f"{what} past the limit of {limit:,}; {way_out}", param, code="limit_exceeded")


def check_texts(lengths: Sequence[int], context: int, param: str) -> None:
    """Tokenizing takes over 100 bytes for each character, however few tokens they make."""
    most = max(MAX_PROMPT_CHARACTERS, CHARACTERS_PER_TOKEN * context)
    if (longest := max(lengths, default=0)) > most:
        raise TooLong(f"`{param}` has {longest:,} characters, past the limit of {most:,}", hint="shorten it")
    what = f"the {sum(lengths):,} characters of `{param}` are"
    check_limit(sum(lengths), PROMPTS_AT_LIMIT * most, what, "send fewer texts at a time", param)


def check_items(count: int, what: str, param: str) -> None:
    check_limit(count, MAX_ITEMS, f"{count:,} {what} are", "drop or join the oldest", param)


def check_schema_size(size: int, param: str) -> None:
    check_limit(size, MAX_SCHEMA_BYTES, f"the {size:,} bytes of `{param}` are", "simplify it", param)


def checked_value_count(document: bytes | bytearray) -> int:
    """Measure JSON without parsing it. The parser stops all other threads, and makes `[]` 30 times larger."""
    values, keys, containers, depth = 1, 0, 0, 0
    is_in_string, escape = False, b""
    for start in range(0, len(document), _SCANNED_BYTES):
        text = (escape + document[start : start + _SCANNED_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        codes = np.frombuffer(text, np.uint8)
        quotes = codes == ord('"')
        marks = codes[np.logical_xor.accumulate(quotes) == is_in_string]
        is_in_string ^= bool(np.count_nonzero(quotes) % 2)
        opens, closes = (marks == ord("[")) | (marks == ord("{")), (marks == ord("]")) | (marks == ord("}"))
        depths = depth + np.cumsum(opens.astype(np.int32) - closes)
        depth = int(depths[-1]) if len(depths) else depth
        containers += int(np.count_nonzero(opens))
        values += int(np.count_nonzero(opens | (marks == ord(","))))
        keys += int(np.count_nonzero(marks == ord(":")))
        check_limit(int(depths.max(initial=0)), MAX_DEPTH, "the body's nesting is", "flatten it")
        check_limit(containers, MAX_CONTAINERS, "the body's lists and objects are", "send less at a time")
        check_limit(values, MAX_VALUES, "the body's values are", "send less at a time")
        check_limit(keys, MAX_KEYS, "the body's keys are", "send less at a time")
    return values + keys
