"""Encoder-decoders beside transformers, both in float32 on all cores."""

import io
import json
import subprocess
import time
from collections.abc import Iterator
from functools import partial

from .measuring import CORES, Figure, MeasurementError, in_turns
from .rows import Row
from .workbench import TEXT, Export, Workbench

NEW_TOKENS = 64
SPOKEN = (
    TEXT,
    "One day a stranger came to the village, and asked her whether he might read it. ",
    "She told him to come back in the spring, when the roads were dry and the work was done. ",
    "He did, and he sat by the window for three days, and then he went away without a word. ",
    "The people talked about him for many years, but they never found out who he was. ",
    "The book is still there, on a shelf above the door.",
)


def _ours(export: Export, *flags: object) -> tuple[list[int], float]:
    result = json.loads(export.run_with(*flags).stdout)
    (tokens,) = result["tokens"]
    return tokens, result["prefill_seconds"] + (len(tokens) - 1) / result["decode_tokens_per_second"]


def _theirs(model, inputs: dict, skipped: int, **settings: object) -> tuple[list[int], float]:
    start = time.perf_counter()
    tokens = model.generate(**inputs, **settings)[0, skipped:].tolist()
    return tokens, time.perf_counter() - start


def _row(bench: Workbench, what: str, ours: partial, theirs: partial) -> Row:
    import torch

    torch.set_num_threads(CORES)
    theirs()  # warms it up
    results = in_turns(bench.repeats, ours, theirs)
    if results[0][0][0] != results[1][0][0]:
        raise MeasurementError(f"{what}: the tokens differ from transformers'")
    rates = (Figure([len(tokens) / seconds for tokens, seconds in runs], "tokens/s") for runs in results)
    return Row(f"{what}, against transformers", *rates, at_least=1.5)


def translation(bench: Workbench) -> Iterator[Row]:
    import transformers

    name, prompt = "google/flan-t5-base", f"translate English to German: {TEXT * 4}"
    export = bench.export(f"hf://{name}", batch=1, context=256)
    ours = partial(_ours, export, "--prompt", prompt, "--max-new-tokens", NEW_TOKENS, "--ignore-eos")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    theirs = partial(_theirs, model, inputs, 1, max_new_tokens=NEW_TOKENS, eos_token_id=None)
    yield _row(bench, f"flan-t5-base: {NEW_TOKENS} tokens from {len(inputs['input_ids'][0])}", ours, theirs)


def speech(bench: Workbench) -> Iterator[Row]:
    import soundfile
    import soxr
    import transformers

    name, rate, file = "openai/whisper-small", 16_000, bench.new_folder() / "speech.wav"
    ours = partial(_ours, bench.export(f"hf://{name}", batch=1), "--audio", file, "--language", "en")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    for text in map("".join, (SPOKEN, SPOKEN[:3])):
        said = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True).stdout
        samples = soxr.resample(*soundfile.read(io.BytesIO(said), dtype="float32"), rate)
        soundfile.write(file, samples, rate, "FLOAT")
        inputs = extractor(samples, sampling_rate=rate, return_tensors="pt")
        theirs = partial(_theirs, model, inputs, 0, language="en")
        yield _row(bench, f"whisper-small: {len(samples) / rate:.0f} seconds of speech", ours, theirs)


COMPARISONS = {it.__name__: it for it in (translation, speech)}
