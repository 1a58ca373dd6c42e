"""whisper-tiny in two stages against transformers, on what espeak-ng says."""

import functools
import io
import json
import subprocess
import zlib
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile
import soxr
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.server.clients import fetch, serving
from tests.support.bundles import export, scratch_folder
from tests.support.cli import shardc
from tests.support.sounds import RATE, as_file, recorded
from tests.support.sweeps import swept

NAME = "openai/whisper-tiny"
SHORT = "The weather is very good today, and we are going to the park."
HINT = "the weather is bad and the weather is good and the weather is"
LONG = (
    "The river ran past the old mill. Every morning, the children walked along the water to their school. "
    "In the winter it was very cold, and nobody wanted to leave the house. When spring came, the birds "
    "returned, and the farmers began to work in the fields again. One day a stranger arrived in the village. "
    "He asked many questions about the mill, and wrote the answers in a small black book. After three weeks "
    "he went away. The people talked about him for many years, but they never found out who he was, "
    "or what he had wanted to know."
)


def spoken(text):
    said = subprocess.run(["espeak-ng", "-s", "150", "--stdout", text], capture_output=True, check=True)
    samples, rate = soundfile.read(io.BytesIO(said.stdout), dtype="float32")
    return soxr.resample(samples, rate, RATE)


@pytest.fixture(scope="module", params=[1, swept(2)], ids=["2x1", "2x2"])
def bundle(request):
    return export(scratch_folder(), f"hf://{NAME}", parallel={"pipeline": 2, "tensor": request.param})


@functools.cache
def reference():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME).requires_grad_(False)
    return model, transformers.WhisperProcessor.from_pretrained(NAME)


def heard_by_transformers(samples, **settings):
    model, processor = reference()
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    tokens = model.generate(**inputs, **settings)[0].tolist()
    return tokens, processor.decode(tokens, skip_special_tokens=True)


@pytest.mark.hub
def test_the_tokens_are_transformers_also_past_30_seconds(bundle, tmp_path):
    def heard(sounds, *flags):
        for at, samples in enumerate(sounds):
            (tmp_path / f"{at}.wav").write_bytes(as_file(samples, subtype="FLOAT"))
        files = [f"--audio={tmp_path}/{at}.wav" for at in range(len(sounds))]
        result = shardc("run", bundle, *files, "--json", *flags)
        assert result.exit_code == 0, result.output
        return list(zip(*map(json.loads(result.stdout).get, ("tokens", "text")), strict=True))

    short, long = spoken(SHORT), spoken(LONG)
    assert len(long) > 32 * RATE
    assert heard([short, long]) == [
        heard_by_transformers(short),
        heard_by_transformers(long, return_timestamps=True),
    ]
    searched = heard_by_transformers(short, language="de", num_beams=2)
    assert heard([short], "--language=de", "--beams=2") == [searched]
    assert json.loads(shardc("verify", bundle, "--json").stdout)["ok"]


@pytest.mark.hub
def test_the_server_transcribes(bundle):
    samples = spoken(SHORT)
    with serving(bundle) as (_, client):

        def transcribed(file, **settings):
            return client.audio.transcriptions.create(model="tiny", file=("sound", file), **settings)

        file = as_file(samples, subtype="FLOAT")
        assert transcribed(file).text == heard_by_transformers(samples)[1].strip()
        timed = transcribed(as_file(samples, format="MP3"), response_format="verbose_json", language="en")
        assert "today" in timed.text
        assert 0 <= timed.segments[0].start < timed.segments[-1].end <= timed.duration
        assert "today" in transcribed(recorded(samples, "webm", "libopus"), language="English").text
        verbose = transcribed(file, response_format="verbose_json", language="en")
        type(verbose).model_validate(verbose.to_dict())  # it has every field that clients require
        tokens = [token for segment in verbose.segments for token in segment.tokens]
        first, text = verbose.segments[0], verbose.text.encode()
        wanted = quality_by_transformers(samples, tokens)
        assert (first.avg_logprob, first.no_speech_prob) == pytest.approx(wanted, rel=1e-3)
        assert first.compression_ratio == len(text) / len(zlib.compress(text))
        assert (first.seek, first.temperature) == (0, 0)
        assert transcribed(file, response_format="srt", language="en").startswith(
            "1\n00:00:00,000 --> 00:00:0"
        )
        before = reference()[1].get_prompt_ids(HINT, "pt")
        prompted = transcribed(file, prompt=HINT).text
        assert (
            prompted == heard_by_transformers(samples, prompt_ids=before)[1].strip() != transcribed(file).text
        )
        for given, settings, cause in (
            (b"text", {}, "cannot read the file"),
            (b"not even read", {"language": "eng"}, "no language `eng`"),
            (file, {"prompt": "<|en|>"}, "special token"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                transcribed(given, **settings)
        assert fetch(client, "audio/transcriptions", {"model": "tiny"})[0] == 400
        assert fetch(client, "completions", {"model": "tiny", "prompt": "a"})[0] == 400


@pytest.mark.hub
def test_generation_config_may_name_the_language(bundle, tmp_path):
    folder, samples = tmp_path / "french", spoken(SHORT)
    reference()[1].save_pretrained(folder)
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(hf_hub_download(NAME, name))
    settings = json.loads(Path(hf_hub_download(NAME, "generation_config.json")).read_text())
    (folder / "generation_config.json").write_text(json.dumps(settings | {"language": "french"}))
    (tmp_path / "a.wav").write_bytes(as_file(samples, subtype="FLOAT"))
    flags = "--audio", tmp_path / "a.wav", "--max-new-tokens=8", "--json"
    result = shardc("run", bundle, "--weights", folder, *flags)
    assert result.exit_code == 0, result.output
    wanted, _ = heard_by_transformers(samples, language="french", max_new_tokens=8)
    assert json.loads(result.stdout)["tokens"] == [wanted]


def quality_by_transformers(samples, tokens):
    """The mean log-probability of English `tokens` and their end, and the probability of no speech."""
    model, processor = reference()
    id_of = processor.tokenizer.convert_tokens_to_ids
    row = [*id_of(["<|startoftranscript|>", "<|en|>", "<|transcribe|>"]), *tokens, id_of("<|endoftext|>")]
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt")
    logprobs = model(**inputs, decoder_input_ids=torch.tensor([row])).logits[0].log_softmax(-1).numpy()
    return logprobs[range(2, len(row) - 1), row[3:]].mean(), np.exp(logprobs[0, id_of("<|nocaptions|>")])
