"""What `init` can offer for a model that does not fit as it is stored."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sharding.config import Config
from sharding.config.types import Quantize
from sharding.errors import InputError
from sharding.frontends.protocol import FrontEnd
from sharding.ir.outline import Outline


def quantized_variants(front_end: FrontEnd) -> Iterator[tuple[Config, Outline]]:
    """The one that loses least comes first. A checkpoint that is stored quantized has none."""
    for quantize in (Quantize("int8"), Quantize("int4")):
        with suppress(InputError):
            yield replace(front_end.config, quantize=quantize), front_end.quantized(quantize)
