"""What `quantize` costs: the unsharded model on the quantized weights, against the same on the originals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.side_files import SideFiles
from sharding.frontends.protocol import Reference
from sharding.runtime.inputs.tokenizer import Tokenizer, has_tokenizer
from sharding.theta.layout import Array, runs
from sharding.verify.expectation import Cost
from sharding.verify.recorded_calls import Passage, Trial
from sharding.verify.references import first_taken, run_row
from sharding.verify.trials import longest_row, vocabulary_of

_POSITIONS_AT_ONCE = 32
# Random tokens would tell little: a model is unsure of every one of them.
SAMPLE = """\
The harbour town woke slowly. By six the first boats had come back, and the fishermen were sorting their \
catch on the quay while gulls argued overhead. Maria opened the bakery, as she had every morning for \
twenty years, and wrote the day's prices on the board by the door.

Water boils at 100 degrees Celsius at sea level. At higher altitudes the air pressure is lower, so it \
boils at a lower temperature, and food takes longer to cook. A pressure cooker has the opposite effect.

Question: A train travels 180 kilometres in two hours. How far does it go in five hours at the same \
speed?
Answer: Its speed is 180 / 2 = 90 kilometres an hour, so in five hours it goes 5 * 90 = 450 kilometres.

def count_words(text):
    counts = {}
    for word in text.lower().split():
        counts[word] = counts.get(word, 0) + 1
    return counts

Dear Mr. Okafor, thank you for your letter of 3 March. We are sorry that the parcel arrived late, and we \
have refunded the cost of delivery. Please let us know if there is anything else that we can do for you.
"""


def decoder_cost(
    bundle: Bundle, models: tuple[Reference, Reference], passages: Sequence[Passage], files: SideFiles | None
) -> Cost:
    """`models` are the original and the quantized. Without `files`, the passages are the user's own."""
    samples = "--inputs" if files is None else "random rows"
    if files and has_tokenizer(files) and not passages[0].source:
        tokens = np.array(Tokenizer(files).encode(SAMPLE), np.int32)[: longest_row(bundle.manifest)]
        if len(tokens) and tokens.max() < vocabulary_of(bundle.manifest):
            samples, passages = "a sample text", [replace(passages[0], tokens=tokens[None])]
    compared = [
        _compared(*(run_row(bundle, it, passage, row, range(len(tokens)))[0] for it in models))
        for passage in passages
        for row, tokens in enumerate(passage.tokens)
    ]
    return _summed(samples, compared)


def forward_cost(
    bundle: Bundle, models: tuple[Reference, Reference], trials: Sequence[Trial], samples: str
) -> Cost:
    names = [it.name for it in bundle.manifest.model.outputs if np.dtype(it.dtype).kind not in "iub"]
    outputs = [[first_taken(bundle, it, [trial])[1] for it in models] for trial in trials]
    pairs = [(original[name], quantized[name]) for original, quantized in outputs for name in names]
    wrong = sum(np.square(a - b, dtype=np.float64).sum() for a, b in pairs)
    cost = Cost(samples)
    if "logits" in names:
        cost = _summed(samples, [_compared(*(it["logits"] for it in pair)) for pair in outputs])
    whole = sum(np.square(a, dtype=np.float64).sum() for a, _ in pairs)
    return replace(cost, error=float(np.sqrt(wrong / whole)) if whole else 0.0)


def _compared(original: Array, quantized: Array) -> Array:
    """For each token, the divergence and whether the likeliest next one is the same."""
    original, quantized = (it.reshape(-1, it.shape[-1]) for it in (original, quantized))
    divergences = []
    for run in runs(len(original), _POSITIONS_AT_ONCE):
        p, q = (_log_softmax(it[slice(*run)]) for it in (original, quantized))
        with np.errstate(invalid="ignore"):
            divergences.append(np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(1))
    return np.stack([np.concatenate(divergences), original.argmax(1) == quantized.argmax(1)], 1)


def _summed(samples: str, compared: Sequence[Array]) -> Cost:
    whole = np.concatenate(compared)
    return Cost(samples, len(whole), *whole.mean(0).tolist())


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return result
