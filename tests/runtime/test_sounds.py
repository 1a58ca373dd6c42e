"""A sound is decoded to its end, whatever its header claims, and a window at a time."""

import io
import struct
import tracemalloc

import numpy as np
import pytest
import transformers

from sharding.errors import InputError
from sharding.runtime.inputs.audio import check_length, read_samples
from sharding.runtime.inputs.spectrogram import Spectrogram
from tests.support.sounds import RATE, as_file, recorded


def tone(seconds, rate=RATE):
    return np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate) / 2


def heard(file):
    check_length(io.BytesIO(file), "it")
    return np.concatenate(list(read_samples(io.BytesIO(file), RATE, "it")))


def assert_is_tone(samples):
    """Lossy codecs delay it, so only its pitch and its loudness are compared."""
    assert np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples) == pytest.approx(440, abs=2)
    assert samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


def scanned(file, **settings):
    sound = Spectrogram(lambda: io.BytesIO(file), "it", transformers.WhisperFeatureExtractor(**settings))
    list(sound.scan())
    return sound


@pytest.mark.parametrize(
    ("format", "rate", "channels", "tolerance"),
    [
        ("WAV", 8000, 1, 1e-3),
        ("WAV", 96_000, 6, 1e-3),
        ("WAV", 22_050, 10, 1e-3),
        ("AIFF", 44_100, 2, 1e-3),
        ("FLAC", 44_100, 2, 1e-3),
        ("MP3", 48_000, 2, 0.05),
        ("OGG", 44_100, 2, 0.05),
    ],
)
def test_any_rate_and_format_gives_the_same_sound(format, rate, channels, tolerance):
    samples = heard(as_file(np.tile(tone(3, rate)[:, None], channels), rate, format))
    assert len(samples) == 3 * RATE
    assert np.abs(samples - tone(3))[1000:-1000].max() < tolerance


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp3", "libmp3lame", {"flags": "+qscale", "global_quality": "472"}),
        ("flac", "flac", {}),
        ("wav", "pcm_s16le", {}),
        ("webm", "libopus", {}),
        ("ogg", "libopus", {}),
        ("adts", "aac", {}),
        ("ipod", "aac", {"to_pipe": False}),
    ],
)
def test_a_recording_without_a_length_is_heard_to_its_end(container, codec, options):
    # The noise gives a variable-rate file a high rate at first, from which a length would be estimated.
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, RATE)
    samples = heard(recorded(np.concatenate([noise, tone(11)]), container, codec, **options))
    assert len(samples) / RATE == pytest.approx(12, abs=0.15)
    assert_is_tone(samples[-2 * RATE : -RATE // 2])


@pytest.mark.parametrize("claimed", [0, 2000, 2**31])
def test_the_length_in_a_header_is_not_believed(claimed):
    wav, flac = bytearray(as_file(tone(3))), bytearray(as_file(tone(3), format="FLAC"))
    struct.pack_into("<I", wav, 4, claimed + 36)
    struct.pack_into("<I", wav, 40, claimed)
    struct.pack_into(">I", flac, 22, claimed)
    for file in (wav, flac):
        np.testing.assert_allclose(heard(file), tone(3), atol=1e-4)


def test_a_tag_after_a_wav_file_is_not_sound_and_a_cut_file_is_heard():
    assert len(heard(as_file(tone(1)) + b"TAG" + bytes(125))) == RATE
    for format in ("WAV", "FLAC", "MP3"):
        file = as_file(tone(4), format=format)
        assert len(heard(file[: len(file) // 2 + 1])) / RATE == pytest.approx(2, abs=0.4)


def test_joined_files_are_all_heard():
    stereo = np.tile(tone(2, 44_100)[:, None], 2)
    samples = heard(recorded(tone(2), "mp3", "libmp3lame") + as_file(stereo, 44_100, "MP3"))
    assert len(samples) / RATE == pytest.approx(4, abs=0.3)
    assert_is_tone(samples[-RATE : -RATE // 4])


def test_sounds_that_are_refused(tmp_path):
    (tmp_path / "other.wav").write_bytes(as_file(tone(1)))
    damaged = bytearray(as_file(tone(10), format="FLAC"))
    damaged[10_000::500] = bytes(len(damaged[10_000::500]))
    for file, cause in (
        (as_file(np.zeros(8000), 1), "limit of 7,200 seconds"),
        (as_file(np.zeros(10), 1), "1 samples a second"),
        (as_file(np.zeros(0)), "no sound"),
        (as_file(np.array([np.nan]), subtype="FLOAT"), "not numbers"),
        (damaged, "is damaged"),
        (b"RIFF", "cannot read it"),
        (b"", "cannot read it"),
        (f"ffconcat version 1.0\nfile {tmp_path}/other.wav\n".encode(), "cannot read it"),
    ):
        with pytest.raises(InputError, match=cause):
            heard(file)


@pytest.mark.parametrize("count", [100, 30 * RATE, 30 * RATE + 1, 30 * RATE + 450, 70 * RATE + 77])
def test_windows_are_slices_of_transformers_spectrogram(count):
    # It is loudest at its end, which decides what is clipped at its start.
    samples = np.float32(np.random.default_rng(0).standard_normal(count) * np.geomspace(1e-6, 0.3, count))
    padding = "longest" if count > 30 * RATE else "max_length"
    extractor = transformers.WhisperFeatureExtractor()
    wanted = extractor(samples, sampling_rate=RATE, truncation=False, padding=padding).input_features[0]
    sound = scanned(as_file(samples, subtype="FLOAT"))
    assert (sound.frames, sound.seconds) == (wanted.shape[1], count / RATE)
    for start in (0, *range(0, sound.frames, 2345)):
        padded = np.pad(wanted, ((0, 0), (0, 3000)))[:, start : start + 3000]
        np.testing.assert_allclose(sound.window(start, 3000), padded, atol=1e-4)


def test_a_longer_sound_takes_no_more_memory():
    def peak(minutes):
        file = as_file(np.zeros(minutes * 60 * RATE, np.int16), format="FLAC")
        tracemalloc.start()
        sound = scanned(file, hop_length=3200, n_fft=3200)  # fewer frames, as tracing them is slow
        for start in range(0, sound.frames, 150):
            sound.window(start, 150)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(6) < peak(2) + 1_000_000  # four minutes' samples have 15,360,000 bytes
