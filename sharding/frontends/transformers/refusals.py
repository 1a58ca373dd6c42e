"""Refusals of a decoder, in words about the model and not about its trace."""

from collections.abc import Iterator
from contextlib import contextmanager

from sharding.errors import InputError
from sharding.frontends.transformers.layers.attention import Mask
from sharding.frontends.transformers.layers.step import NO_SUCH_LAYER
from sharding.trace.sizes import DYNAMIC_HINT
from sharding.trace.source_locations import MASK_HINT

_MECHANISMS = {
    DYNAMIC_HINT: "it depends on a whole sequence's length, as a recurrence in fixed chunks does",
    MASK_HINT: "it routes or selects tokens by their values, outside transformers' experts interface",
}


@contextmanager
def explaining_a_decoder() -> Iterator[None]:
    """The tracer's hints are for the author of the code, which a user of transformers is not."""
    try:
        yield
    except InputError as error:
        if error.at and error.message.startswith("cannot export"):
            mechanism = next((it for hint, it in _MECHANISMS.items() if hint in (error.hint or "")), None)
            if isinstance(getattr(error.__cause__, "obj", None), Mask):
                mechanism = "it builds on a finished attention mask, as a prefix that sees itself whole does"
            message = f"{error.message.partition(': ')[0]}: {mechanism}" if mechanism else error.message
            raise InputError(message, at=error.at, hint=NO_SUCH_LAYER) from error.__cause__
        raise
