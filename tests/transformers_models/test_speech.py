"""whisper-tiny on 2 x 2 devices against transformers, on what espeak-ng says."""

import io
import json
import struct
import subprocess

import numpy as np
import openai
import pytest
import soundfile
import soxr
import transformers

from sharding.errors import InputError
from sharding.runtime.inputs.audio import read_sound
from tests.server.clients import fetch, serving
from tests.support.bundles import export, scratch_folder
from tests.support.cli import shardc

NAME, RATE = "openai/whisper-tiny", 16_000
SHORT = "The weather is very good today, and we are going to the park."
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


def as_file(samples, rate=RATE, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.fixture(scope="module")
def bundle():
    return export(scratch_folder(), f"hf://{NAME}", parallel={"pipeline": 2, "tensor": 2})


def heard_by_transformers(samples, **settings):
    processor = transformers.WhisperProcessor.from_pretrained(NAME)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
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
        assert transcribed(file, response_format="srt", language="en").startswith(
            "1\n00:00:00,000 --> 00:00:0"
        )
        for given, settings, cause in (
            (b"text", {}, "cannot read the file"),
            (file, {"language": "eng"}, "no language `eng`"),
            (file, {"prompt": "Hello"}, "prompt"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                transcribed(given, **settings)
        assert fetch(client, "audio/transcriptions", {"model": "tiny"})[0] == 400
        assert fetch(client, "completions", {"model": "tiny", "prompt": "a"})[0] == 400


@pytest.mark.parametrize(
    ("format", "rate", "channels", "tolerance"),
    [("WAV", 8000, 1, 1e-3), ("WAV", 96_000, 6, 1e-3), ("FLAC", 44_100, 2, 1e-3), ("MP3", 48_000, 2, 0.05)],
)
def test_any_rate_and_format_gives_the_same_sound(format, rate, channels, tolerance):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(3 * rate) / rate) / 2

    file = as_file(np.tile(tone(rate)[:, None], channels), rate, format)
    samples = read_sound(io.BytesIO(file), RATE, "it")
    assert len(samples) == 3 * RATE
    assert np.abs(samples - tone(RATE))[1000:-1000].max() < tolerance


def test_sounds_that_are_refused():
    slow = bytearray(as_file(np.zeros(8000)))
    struct.pack_into("<II", slow, 24, 1, 2)  # one sample a second
    for file, cause in (
        (slow, "8,000 seconds"),
        (as_file(np.zeros(0)), "no sound"),
        (as_file(np.array([np.nan]), subtype="FLOAT"), "not numbers"),
        (b"RIFF", "cannot read it"),
    ):
        with pytest.raises(InputError, match=cause):
            read_sound(io.BytesIO(file), RATE, "it")
