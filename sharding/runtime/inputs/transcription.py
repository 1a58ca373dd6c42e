"""Whisper's way through a sound, a window at a time, with the tokens that transformers gives."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sharding.errors import InputError, did_you_mean
from sharding.frontends.tokenizing import language_codes, load_processor
from sharding.runtime.engine.encoder_inputs import EncoderInput
from sharding.runtime.engine.generation import Generation, Options
from sharding.runtime.engine.service import Service
from sharding.runtime.inputs.processor import InputProcessor, Opening
from sharding.runtime.inputs.spectrogram import OpenFile, Spectrogram
from sharding.theta.layout import Array

FRAMES_PER_STAMP = 2


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    tokens: list[int]


@dataclass(frozen=True)
class Quality:
    """How far a window's text can be trusted, under the names of OpenAI's API."""

    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Window:
    seek: int  # its first frame
    language: str | None
    segments: list[Segment]
    times: list[float]  # at which its tokens came
    quality: Quality | None


class Transcriber:
    def __init__(self, processor: InputProcessor) -> None:
        if processor.takes != "audio":
            raise InputError("this model takes no sound", hint="export a Whisper model to transcribe")
        assert processor.capacity.encoder
        self._processor, files, setting = processor, processor.files, processor.defaults.setting
        self._positions = processor.capacity.encoder.positions
        bins, self._frames = map(int, files.bundle.manifest.model.encoder_inputs[0].shape[1:])
        self._extractor = load_processor(files.paths(), files.location, files.bundle.manifest.model.family)
        if (made := self._extractor.feature_size) != bins:
            raise InputError(f"the processor makes {made} mel bins, and the model takes {bins}")
        languages = setting("lang_to_id", dict[str, int]) or {}
        self._languages = {word.strip("<|>"): token for word, token in languages.items()}
        self._no_stamps = setting("no_timestamps_token_id", int)
        self._first_stamp = (self._no_stamps or processor.capacity.vocabulary) + 1
        self._latest_start = setting("max_initial_timestamp_index", int)
        self._end = min(processor.defaults.ends, default=self._first_stamp)  # words come before it

    def listen(self, open_file: OpenFile, name: str) -> Spectrogram:
        return Spectrogram(open_file, name, self._extractor)

    def check_language(self, language: str | None) -> None:
        """Before any sound is decoded."""
        if language := language or self._processor.defaults.setting("language", str):
            self._language_token(language)

    def context_of(self, prompt: str) -> list[int]:
        """The tokens that give every window this text as what was said before. A long one keeps its end."""
        tokenizer, most = self._processor.tokenizer, self._processor.capacity.longest // 2 - 1
        if (mark := tokenizer.controls.get("<|startofprev|>")) is None:
            raise InputError("this model's tokenizer has no <|startofprev|>", hint="leave `prompt` out")
        tokens = tokenizer.encode(f" {prompt.strip()}", "`prompt`", add_special_tokens=False)
        if special := [token for token in tokens if token >= self._end]:
            raise InputError(f"`prompt` has the special token {tokenizer.word(special[0])}", hint="remove it")
        return [mark, *tokens[-most:]]

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._processor.tokenizer.decode([token for token in tokens if token < self._end])

    def windows(
        self,
        service: Service,
        sound: Spectrogram,
        options: Options,
        language: str | None,
        timed: bool = False,
        scored: bool = False,
        context: Sequence[int] = (),
    ) -> Iterator[Window]:
        """A sound of over one window is always `timed`: the model's timestamps say where the next begins."""
        total, seek = sound.frames, 0
        timed = (
            timed or total > self._frames or bool(self._processor.defaults.setting("return_timestamps", bool))
        )
        if timed and self._no_stamps is None:
            raise InputError("generation_config.json has no `no_timestamps_token_id`, which timestamps need")
        opening = self._opening(service, self._source(sound, 0), language, timed)
        spoken = next((name for name, token in self._languages.items() if token in opening), None)
        options = replace(
            options,
            usual_new_tokens=self._processor.defaults.new_tokens(0),
            as_text=False,
            rule=self._stamp_rule if timed else None,
            logprobs=0 if scored else None,
        )
        while seek < total:
            source = self._source(sound, seek)
            generation, logprobs = self._generate(service, Opening([*context, *opening], source), options)
            tokens = generation.tokens[: -1 if generation.finish == "stop" else None]
            segments, covered = self._segments(tokens, seek, min(self._frames, total - seek))
            segments = [replace(it, end=min(it.end, sound.seconds)) for it in segments]
            quality = (
                self._quality(service, Opening(opening[:1], source), tokens, logprobs) if scored else None
            )
            yield Window(seek, spoken, segments, generation.times, quality)
            seek += covered
        sound.close()

    def _quality(self, service: Service, start: Opening, tokens: list[int], logprobs: list[float]) -> Quality:
        assert self._no_stamps
        logits, text = self._first_logits(service, start), self.text_of(tokens).strip().encode()
        # Whisper's vocabularies have the token for no speech just before the one for no timestamps.
        no_speech = np.exp(logits[self._no_stamps - 1] - np.logaddexp.reduce(logits, dtype=np.float64))
        return Quality(float(np.mean(logprobs)), len(text) / len(zlib.compress(text)), float(no_speech))

    def _source(self, sound: Spectrogram, seek: int) -> EncoderInput:
        return EncoderInput({"input_features": sound.window(seek, self._frames)[None]}, self._positions)

    def _generate(
        self, service: Service, opening: Opening, options: Options
    ) -> tuple[Generation, list[float]]:
        """With its tokens' log-probabilities, if `options` asks for them."""
        rows = self._processor.prepare(opening, options, "the transcription")
        with closing(service.pieces(rows, streams=False)) as pieces:
            return rows[0], [score.logprob for piece in pieces for score in piece.scores]

    def _opening(
        self, service: Service, source: EncoderInput, language: str | None, timed: bool
    ) -> list[int]:
        """The start, the language, the task, and whether to give timestamps."""
        setting, start = self._processor.defaults.setting, self._processor.defaults.decoder_start()
        language, task = language or setting("language", str), setting("task", str)
        if language or task:
            tasks = setting("task_to_id", dict[str, int]) or {}
            forced = [self._language_token(language) if language else None, tasks.get(task or "transcribe")]
        else:
            forced = [token for _, token in setting("forced_decoder_ids", list[tuple[int, int | None]]) or ()]
        if self._languages and forced[:1] in ([], [None]):
            forced[:1] = [self._detected(service, Opening([start], source))]
        tokens = [start, *(token for token in forced if token not in (None, self._no_stamps))]
        return [*tokens, self._no_stamps] if self._no_stamps and not timed else tokens

    def _language_token(self, language: str) -> int | None:
        """`language` is a code, its token or an English name."""
        written, codes = language.lower().strip("<|> "), language_codes()
        code = codes.get(written, written)
        if code not in self._languages and (self._languages or code != "en"):
            names = [name for name, it in codes.items() if it in self._languages]
            hint = did_you_mean(written, [*self._languages, *names])
            raise InputError(
                f"this model has no language `{language}`",
                hint=hint or "give a code such as `en`, or let the model find it",
            )
        return self._languages.get(code)

    def _detected(self, service: Service, opening: Opening) -> int:
        logits = self._first_logits(service, opening)
        return int(max(self._languages.values(), key=lambda token: logits[token]))

    def _first_logits(self, service: Service, opening: Opening) -> Array:
        options = Options(max_new_tokens=1, as_text=False, keep_logits=True)
        return self._generate(service, opening, options)[0].logits[0]

    def _stamp_rule(self, new: Sequence[int], scores: Array) -> None:
        """Timestamps open and close each segment, never go back, and win if together they are likeliest."""
        first = self._first_stamp
        scores[first - 1] = -np.inf
        if stamps := [token for token in new if token >= first]:
            closes = new[-1] >= first and len(new) > 1 and new[-2] < first
            scores[first : stamps[-1] + (not closes)] = -np.inf
            if new[-1] >= first:
                scores[slice(self._end) if closes else slice(first, None)] = -np.inf
        if not new and self._latest_start is not None:
            scores[first + self._latest_start + 1 :] = -np.inf
        if not new or np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf

    def _segments(self, tokens: list[int], seek: int, frames: int) -> tuple[list[Segment], int]:
        """With the frames that they cover. What follows the last closed segment is heard again."""
        is_stamp = [token >= self._first_stamp for token in tokens]
        cuts = [at + 1 for at, pair in enumerate(pairwise(is_stamp)) if all(pair)]

        def frame_of(token: int) -> int:
            return (token - self._first_stamp) * FRAMES_PER_STAMP

        def segment(own: list[int]) -> Segment:
            stamps = [frame_of(token) for token in own if token >= self._first_stamp]
            start, end = stamps[:2] if stamps[1:] else (0, frames)
            per_frame = self._extractor.hop_length / self._extractor.sampling_rate
            return Segment((seek + start) * per_frame, (seek + end) * per_frame, own)

        if not cuts or is_stamp[-2:] == [False, True]:
            edges, covered = [0, *cuts, len(tokens)], frames
        else:
            edges, covered = [0, *cuts[:-1], cuts[-1] + 1], frame_of(tokens[cuts[-1] - 1]) or frames
        return [segment(tokens[start:stop]) for start, stop in pairwise(edges)], covered
