"""From a sound file to one channel of samples, a block at a time. FFmpeg decodes it, through PyAV."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from sharding.errors import InputError
from sharding.theta.layout import Array

MAX_SECONDS = 2 * 3600
MAX_SAMPLES = 2**30  # over all channels, at the file's own rate
RATES = range(1000, 768_001)
_HINT = "give WAV, FLAC, MP3, Ogg, M4A, WebM, AAC, AIFF or CAF"
# FFmpeg also reads playlists, which name other files and URLs.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,au,amr,nistsphere"
_BLOCK_SAMPLES = 2**16
_DAMAGED_SHARE = 0.01  # of the packets. Tags between joined files, and a cut end, count as damaged.
_TAGS = (b"ID3", b"id3", b"TAG", b"APE", b"LIS")  # what may follow a WAV file's declared end


def check_length(file: BinaryIO, name: str) -> None:
    """Adds up the packets without decoding them. A header's length may be absent, estimated or wrong."""
    with _audio_stream(file, name) as (container, stream):
        seconds, tick = 0.0, float(stream.time_base)
        per_second = stream.codec_context.sample_rate * stream.codec_context.channels
        for packet in container.demux(stream):
            seconds += (packet.duration or 0) * tick
            _check_limits(seconds, seconds * per_second, name)


def read_samples(file: BinaryIO, rate: int, name: str) -> Iterator[Array]:
    """To the file's end, with the channels mixed."""
    import soxr

    seconds, count = 0.0, 0
    with _audio_stream(file, name) as (container, stream):
        # Files that were joined may differ in their rate or their channels.
        for (own_rate, _, _), frames in groupby(_frames(container, stream, name), _form_of):
            if own_rate not in RATES:
                hint = f"the rate must be from {RATES[0]:,} to {RATES[-1]:,}"
                raise InputError(f"{name} has {own_rate:,} samples a second", hint=hint)
            resampler = soxr.ResampleStream(own_rate, rate, 1)
            for block in _blocks(frames):
                seconds, count = seconds + len(block) / own_rate, count + block.size
                _check_limits(seconds, count, name)
                if not np.isfinite(block).all():
                    raise InputError(f"{name} holds samples that are not numbers")
                yield resampler.resample_chunk(block.mean(1))
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
    if not count:
        raise InputError(f"{name} holds no sound")


def _check_limits(seconds: float, samples: float, name: str) -> None:
    # Encoders pad a sound a little.
    if seconds > MAX_SECONDS + 1 or samples > MAX_SAMPLES:
        raise InputError(
            f"{name} is past the limit of {MAX_SECONDS:,} seconds, or of {MAX_SAMPLES:,} samples",
            hint="cut it into shorter files",
        )


@contextmanager
def _audio_stream(file: BinaryIO, name: str) -> Iterator[tuple[Any, Any]]:
    import av

    if not file.seekable():
        raise InputError(f"{name} is a pipe, and a sound is read more than once", hint="save it as a file")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    if _is_longer_than_its_header(file):
        options["ignore_length"] = "1"
    file.seek(0)
    try:
        with av.open(_Unnamed(file), "r", container_options=options, metadata_errors="ignore") as container:
            stream: Any = container.streams.best("audio")
            if stream is None or stream.codec_context is None:
                raise InputError(f"{name} holds no sound that can be decoded", hint=_HINT)
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"cannot read {name}: {error.strerror}", hint=_HINT) from None


class _Unnamed:
    """A file as FFmpeg expects it. Without a name, its content alone decides its format."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.read, self.tell = file, file.read, file.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged header may point anywhere
            return -1


def _is_longer_than_its_header(file: BinaryIO) -> bool:
    """A WAV file that was written to a pipe, or never closed, may declare only its first block."""
    file.seek(0)
    header = file.read(12)
    if header[:4] != b"RIFF" or header[8:] != b"WAVE":
        return False
    size = int.from_bytes(header[4:8], "little")
    file.seek(8 + size + size % 2)
    after = file.read(3)
    return len(after) == 3 and after not in _TAGS


def _frames(container: Any, stream: Any, name: str) -> Iterator[Any]:
    """As players do, it skips a damaged packet."""
    import av

    packets = damaged = 0
    expected = None
    for packet in container.demux(stream):
        packets += 1
        if stream.codec_context.name == "flac" and packet.pts is not None and packet.duration:
            # FLAC's parser drops damaged frames itself, which shows only in the next one's number.
            dropped = 0 if expected is None else max(0, packet.pts - expected) // packet.duration
            packets, damaged, expected = packets + dropped, damaged + dropped, packet.pts + packet.duration
        try:
            yield from packet.decode()
        except av.FFmpegError:
            damaged += 1
    if damaged > 2 + _DAMAGED_SHARE * packets:
        raise InputError(f"{name} is damaged: {damaged} of its {packets} packets cannot be decoded")


def _form_of(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def _blocks(frames: Iterator[Any]) -> Iterator[Array]:
    """[samples, channels], in float32."""
    import av

    to_floats = av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)

    def arrays(frame: Any) -> list[Array]:
        return [it.to_ndarray().reshape(it.samples, -1) for it in to_floats.resample(frame)]

    for frame in frames:
        frame.pts = None  # gaps in the timestamps do not matter
        yield from arrays(frame)
    yield from arrays(None)
