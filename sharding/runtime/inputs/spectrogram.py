"""Whisper's log-mel spectrogram of a sound file, with only a window of it in memory.

transformers clips the whole spectrogram relative to its peak. So one pass over the file finds the peak, and
a second gives the windows.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import numpy as np

from sharding.frontends.tokenizing import log_mel_frames
from sharding.runtime.inputs.audio import check_length, read_samples
from sharding.theta.layout import Array

OpenFile = Callable[[], AbstractContextManager[BinaryIO]]
_DYNAMIC_RANGE = 8  # powers of ten


class Spectrogram:
    def __init__(self, open_file: OpenFile, name: str, extractor: Any) -> None:
        """`extractor` is transformers' feature extractor. Call `scan` before `window`."""
        self._open_file, self._name, self._extractor = open_file, name, extractor
        self.seconds, self.frames = 0.0, 0
        self._peak = -np.inf
        self._unread = self._blocks()
        self._held, self._held_from = np.empty((extractor.feature_size, 0), np.float32), 0

    def scan(self) -> Iterator[None]:
        """Checks the file, and finds its length and peak. It pauses often, so that a caller can give up."""
        with self._open_file() as file:
            check_length(file, self._name)
        for block in self._blocks():
            self.frames += block.shape[1]
            self._peak = max(self._peak, float(block.max()))
            yield

    def window(self, start: int, frames: int) -> Array:
        """[mel bins, frames], with zeros past the end. `start` never goes back."""
        pieces, end = [self._held], self._held_from + self._held.shape[1]
        while end < start + frames and (block := next(self._unread, None)) is not None:
            pieces.append(block)
            end += block.shape[1]
        self._held, self._held_from = np.concatenate(pieces, 1)[:, start - self._held_from :], start
        scaled = (np.maximum(self._held[:, :frames], self._peak - _DYNAMIC_RANGE) + 4) / 4
        return np.pad(scaled, ((0, 0), (0, frames - scaled.shape[1])))

    def close(self) -> None:
        self._unread.close()
        self._held = self._held[:, :0].copy()

    def _blocks(self) -> Generator[Array, None, None]:
        """The signal is mirrored at both its ends, and one shorter than a window is filled with silence."""
        extractor = self._extractor
        hop, width, shortest = extractor.hop_length, extractor.n_fft, extractor.n_samples
        signal, count, is_first = np.empty(0, np.float32), 0, True
        with self._open_file() as file:
            for samples in read_samples(file, extractor.sampling_rate, self._name):
                signal, count = np.concatenate([signal, samples]), count + len(samples)
                if len(signal) > shortest + width:
                    if is_first:
                        signal, is_first = np.pad(signal, (width // 2, 0), "reflect"), False
                    yield log_mel_frames(extractor, signal[: shortest + width - hop])
                    signal = signal[shortest:]
        self.seconds = count / extractor.sampling_rate
        signal = np.pad(signal, (0, max(0, shortest - count)))
        signal = np.pad(signal, (width // 2 if is_first else 0, width // 2), "reflect")
        if (last := log_mel_frames(extractor, signal)[:, :-1]).size:
            yield last
