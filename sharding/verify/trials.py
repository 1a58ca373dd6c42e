"""The seeded inputs that a bundle and its reference are both given."""

from dataclasses import dataclass

import numpy as np

from sharding.bundle.manifest import InputSpec, Manifest
from sharding.ir.paging import PAGE_SIZE, pages_for
from sharding.theta.layout import Array

LENGTH = PAGE_SIZE + 3
DECODE_STEPS = 3


@dataclass(frozen=True)
class Trial:
    function: str
    inputs: dict[str, Array]


def decoder_trials(manifest: Manifest) -> tuple[Array, list[Trial]]:
    """Rows of tokens, and calls that go through them: a prefill of unequal lengths, then single steps."""
    model, limits = manifest.model, manifest.limits
    total = min(LENGTH + DECODE_STEPS, limits["context"], model.refill_at or limits["context"])
    steps, rows = min(DECODE_STEPS, total - 1), min(2, limits["batch"])
    vocabulary = next(spec.below for spec in model.inputs if spec.name == "tokens")
    tokens = np.random.default_rng(0).integers(vocabulary or 1, size=(rows, total), dtype=np.int32)
    # The second row crosses a page boundary as it decodes, and no page is where its number suggests.
    lengths = np.minimum([total - steps, PAGE_SIZE - 1][:rows], total - steps).astype(np.int32)
    page_table = np.arange(rows * pages_for(total), dtype=np.int32)[::-1].reshape(rows, -1)

    def trial(function: str, start: Array, count: Array) -> Trial:
        taken = np.take_along_axis(tokens, start[:, None] + np.arange(count.max()), axis=1)
        inputs = {"tokens": taken, "start": start, "count": count, "page_table": page_table}
        return Trial(
            function, inputs | {"total": start + count, "slots": np.arange(rows, dtype=np.int32)[::-1]}
        )

    decodes = [trial("decode", lengths + step, np.ones_like(lengths)) for step in range(steps)]
    return tokens, [trial("prefill", np.zeros_like(lengths), lengths), *decodes]


def forward_trials(manifest: Manifest) -> list[Trial]:
    """One call with modest sizes, and one with every dynamic size at its least."""
    random = np.random.default_rng(0)
    least = dict.fromkeys(manifest.limits, 1) | (manifest.model.minimums or {})
    modest = {
        name: min(limit, least[name] * (2 if name == "batch" else LENGTH))
        for name, limit in manifest.limits.items()
    }
    return [
        Trial("forward", {spec.name: _random(spec, sizes, random) for spec in manifest.model.inputs})
        for sizes in (modest, least)
    ]


def _random(spec: InputSpec, sizes: dict[str, int], random: np.random.Generator) -> Array:
    shape, dtype = (
        [sizes[size] if isinstance(size, str) else size for size in spec.shape],
        np.dtype(spec.dtype),
    )
    if spec.below:
        return np.asarray(random.integers(spec.below, size=shape)).astype(dtype)
    if dtype.kind not in "iub":
        return np.asarray(random.standard_normal(shape)).astype(dtype)
    # Most likely a mask: it hides some positions, but never a row's first.
    mask = np.asarray(random.random(shape) < 0.8)
    np.atleast_1d(mask)[..., 0] = True
    return mask.astype(dtype)
