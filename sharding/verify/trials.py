"""The inputs that a bundle and its reference are both given."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from sharding.bundle.manifest import InputSpec, Manifest
from sharding.errors import InputError
from sharding.ir.batch import PREVIOUS
from sharding.ir.functions import DRAFT
from sharding.ir.paging import PAGE_SIZE
from sharding.runtime.engine.encoder_inputs import EncoderInput, PromptImage, random_input, text_input
from sharding.theta.layout import Array
from sharding.verify.recorded_calls import Passage, Trial, record_calls

LENGTH = PAGE_SIZE + 3
DECODE_STEPS = 3
PERIOD = 65_521  # a large input repeats after so many elements, so that a record of it is small
_INTEGER_BITS = (63, 31, 15, 7, 3, 2)  # the sizes of integers to try, until a model takes them


def seeded_passages(manifest: Manifest, window: int) -> list[Passage]:
    """Short rows of unequal length, and one that goes well past the model's window, if it has one."""
    limits, random = manifest.limits, np.random.default_rng(0)
    short = min(LENGTH + DECODE_STEPS, longest_row(manifest))
    shapes = [((min(2, limits["batch"]), short), DECODE_STEPS)]
    if short < 2 * window and window < longest_row(manifest):
        shapes.append(((1, min(2 * window, longest_row(manifest))), 1))
    below = vocabulary_of(manifest)
    return [
        _passage(manifest, random.integers(below, size=shape, dtype=np.int32), steps)
        for shape, steps in shapes
    ]


def image_passage(manifest: Manifest, features_of: Callable[[EncoderInput], Array]) -> Passage:
    """One row, with an image after its first token."""
    random = np.random.default_rng(0)
    features = features_of(source := _periodic_source(random_input(manifest.model, 0, random)))
    if (total := len(features) + 2 + DECODE_STEPS) > longest_row(manifest):
        hint = f"export with a `limits.context` of {total} or more"
        raise InputError(f"an image takes {len(features)} tokens, which leaves no room for a text", hint=hint)
    assert manifest.model.encoder
    tokens = random.integers(vocabulary_of(manifest), size=(1, total), dtype=np.int32)
    tokens[tokens == manifest.model.encoder.image_token] = 0
    image = PromptImage(source, 1 + np.arange(len(features)), features)
    return record_calls(manifest, tokens, [total - DECODE_STEPS], DECODE_STEPS, image=image)


def given_passages(manifest: Manifest, given: Mapping[str, Array]) -> list[Passage]:
    name = next((it for it in ("input_ids", "tokens") if it in given), None)
    if name is None or given[name].ndim not in (1, 2) or given[name].dtype.kind not in "iu":
        raise InputError("for a decoder, --inputs holds `input_ids`: whole numbers, as [rows, length]")
    rows = np.atleast_2d(given[name])
    kept = np.atleast_2d(given.get("attention_mask", np.ones_like(rows))) != 0
    if kept.shape != rows.shape or not rows.size or not kept.any(1).all():
        raise InputError(f"`{name}` of --inputs is empty, or its `attention_mask` does not fit it")
    if rows[kept].min() < 0 or rows[kept].max() >= vocabulary_of(manifest):
        raise InputError(
            f"`{name}` of --inputs has a token outside the vocabulary of {vocabulary_of(manifest)}"
        )
    if kept.sum(1).max() > longest_row(manifest):
        raise InputError(
            f"a row of --inputs is longer than {longest_row(manifest)} tokens, the most that is verified"
        )
    return [
        _passage(manifest, row[own][None].astype(np.int32), 1) for row, own in zip(rows, kept, strict=True)
    ]


def longest_row(manifest: Manifest) -> int:
    return min(manifest.limits["context"], manifest.model.refill_at or manifest.limits["context"])


def vocabulary_of(manifest: Manifest) -> int:
    return next(spec.below for spec in manifest.model.inputs if spec.name == "tokens") or 1


def _passage(manifest: Manifest, tokens: Array, steps: int) -> Passage:
    """A prefill, then single steps. The second row crosses a page boundary as it decodes."""
    (rows, total), steps = tokens.shape, min(steps, tokens.shape[1] - 1)
    model, source = manifest.model, None
    if model.encoder and model.encoder.leaves_state:  # its text is the first row's
        source = text_input((tokens[0] % (model.encoder_inputs[0].below or 1)).tolist())
        if model.encoder.takes != "text":
            source = _periodic_source(random_input(model, total, np.random.default_rng(0)))
    lengths = [total - steps, min(PAGE_SIZE - 1, total - steps)][:rows]
    return record_calls(manifest, tokens, lengths, steps, source)


def draft_trial(manifest: Manifest) -> Trial:
    """One row within the first page, with every token's logits, after random hidden states."""
    random, length = np.random.default_rng(0), min(PAGE_SIZE, longest_row(manifest))
    sizes = dict.fromkeys(("step", "outputs", "kept"), length)
    specs = {it.name: it for it in manifest.model.functions[DRAFT]}
    inputs = {
        name: np.zeros([sizes.get(size, 1) if isinstance(size, str) else size for size in it.shape], it.dtype)
        for name, it in specs.items()
    }
    inputs |= dict.fromkeys(("positions", "wanted", "kept"), np.arange(length, dtype=np.int32))
    inputs |= {name: _random(specs[name], sizes, 0, False, random) for name in ("tokens", PREVIOUS)}
    inputs["count"] += length
    return Trial(DRAFT, inputs)


def forward_choices(manifest: Manifest) -> Iterator[list[Trial]]:
    """Groups of calls. Of each, the first that the model takes is used.

    Nothing says what an integer input means, so it is tried as a mask and over the widest range that works.
    """
    least = dict.fromkeys(manifest.limits, 1) | (manifest.model.minimums or {})
    modest = {
        name: min(limit, least[name] * (2 if name == "batch" else LENGTH))
        for name, limit in manifest.limits.items()
    }

    def trial(sizes: Mapping[str, int], bits: int, signed: bool = False) -> Trial:
        random = np.random.default_rng(0)
        return Trial(
            "forward",
            {it.name: _periodic(_random(it, sizes, bits, signed, random)) for it in manifest.model.inputs},
        )

    yield from ([trial(sizes, 0), trial(sizes, 1)] for sizes in (modest, least))
    if any(map(_is_free_integer, manifest.model.inputs)):
        yield [trial(modest, bits, signed) for bits in _INTEGER_BITS for signed in (True, False)] + [
            trial(modest, 1)
        ]


def _periodic(array: Array) -> Array:
    """Masks stay as they are, since each row's first position has to be kept."""
    is_noise = array.dtype.kind not in "iub" and array.size > PERIOD
    return np.resize(array.reshape(-1)[:PERIOD], array.shape) if is_noise else array


def _periodic_source(source: EncoderInput) -> EncoderInput:
    return EncoderInput({name: _periodic(it) for name, it in source.inputs.items()}, source.positions)


def _is_free_integer(spec: InputSpec) -> bool:
    return np.dtype(spec.dtype).kind in "iu" and not spec.below and "mask" not in spec.name.lower()


def _random(
    spec: InputSpec, sizes: Mapping[str, int], bits: int, signed: bool, random: np.random.Generator
) -> Array:
    shape, dtype = (
        [sizes[size] if isinstance(size, str) else size for size in spec.shape],
        np.dtype(spec.dtype),
    )
    if spec.below:
        return np.asarray(random.integers(spec.below, size=shape)).astype(dtype)
    if dtype.kind not in "iub":
        return np.asarray(random.standard_normal(shape)).astype(dtype)
    if bits and _is_free_integer(spec):
        # Of every order of size, and never 0, which may be a divisor.
        most = min(bits, np.iinfo(dtype).bits - 1)
        numbers = np.maximum(random.integers(2**most, size=shape) >> random.integers(most, size=shape), 1)
        return np.asarray(
            numbers * random.choice([1, -1 if signed and dtype.kind == "i" else 1], shape)
        ).astype(dtype)
    # As a mask, it hides some positions, but never a row's first.
    mask = np.asarray(random.random(shape) < 0.8)
    np.atleast_1d(mask)[..., 0] = True
    return mask.astype(dtype)
