"""A decoder's speed, as a plan estimates it and a bundle remembers it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    first_token_seconds: float
    decode_tokens_per_second: float  # of one row
    batch_tokens_per_second: float  # of all rows together
    first_token_bound: str  # what takes most of the time: bandwidth, compute or link
    decode_bound: str
    batch_bound: str
    prompt_tokens: int  # that each row has
    batch_rows: int
