"""From a sound file to one channel of samples."""

from typing import BinaryIO

import numpy as np

from sharding.errors import InputError
from sharding.theta.layout import Array

MAX_SECONDS = 2 * 3600
MAX_SAMPLES = 2**30  # over all channels, at the file's own rate
_BLOCK_SAMPLES = 2**20


def read_sound(file: BinaryIO, rate: int, name: str) -> Array:
    """Its length is read from its header first."""
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(file) as sound:
            seconds, count = sound.frames / sound.samplerate, sound.frames * sound.channels
            if seconds > MAX_SECONDS or count > MAX_SAMPLES:
                raise InputError(
                    f"{name} has {seconds:,.0f} seconds in {count:,} samples",
                    hint=f"the limits are {MAX_SECONDS:,} and {MAX_SAMPLES:,}; cut it into shorter files",
                )
            resampler, pieces = soxr.ResampleStream(sound.samplerate, rate, 1), []
            # A cut file has fewer samples than its header says, so the end is where reading gives none.
            while len(block := sound.read(_BLOCK_SAMPLES // sound.channels, "float32", always_2d=True)):
                pieces.append(resampler.resample_chunk(block.mean(1)))
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"cannot read {name}: {error.error_string}", hint="give WAV, FLAC, MP3 or Ogg"
        ) from None
    samples = np.concatenate([*pieces, resampler.resample_chunk(np.empty(0, np.float32), last=True)])
    if not len(samples) or not np.isfinite(samples).all():
        raise InputError(f"{name} holds no sound, or samples that are not numbers")
    return samples
