"""The answer to a sound file, in the formats of OpenAI's API."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from datetime import datetime, timedelta
from typing import BinaryIO, TypeVar

from starlette.concurrency import iterate_in_threadpool, run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response

from sharding.runtime.engine.generation import Options
from sharding.runtime.engine.service import Service
from sharding.runtime.inputs.processor import InputProcessor
from sharding.runtime.inputs.transcription import Segment, Transcriber, Window
from sharding.runtime.server.accounts import Account
from sharding.runtime.server.bodies import TranscriptionBody
from sharding.runtime.server.failures import json_response

T = TypeVar("T")


async def _while_connected(steps: Iterator[T], request: Request) -> list[T]:
    results = []
    async for result in iterate_in_threadpool(steps):
        if await request.is_disconnected():
            raise ClientDisconnect
        results.append(result)
    return results


class Transcriptions:
    def __init__(self, processor: InputProcessor, service: Service) -> None:
        self.processor, self.service, self._transcriber = processor, service, Transcriber(processor)
        self._sampling = processor.defaults.greedy()

    async def answer(
        self, body: TranscriptionBody, file: BinaryIO, request: Request, account: Account
    ) -> Response:
        transcriber, form = self._transcriber, body.response_format
        transcriber.check_language(body.language)
        account.started, prompt = time.perf_counter(), (body.prompt or "").strip()
        context = await run_in_threadpool(transcriber.context_of, prompt) if prompt else []
        sound = transcriber.listen(lambda: nullcontext(file), "the file")
        await _while_connected(sound.scan(), request)
        options = Options(self._sampling.but(temperature=body.temperature))
        timed, scored = form not in ("json", "text"), form == "verbose_json"
        steps = transcriber.windows(self.service, sound, options, body.language, timed, scored, context)
        windows = await _while_connected(steps, request)
        account.new_tokens = sum(len(window.times) for window in windows)
        account.first_token = next((moment for window in windows for moment in window.times), None)
        return await run_in_threadpool(self._response, body, windows, sound.seconds)

    def _response(self, body: TranscriptionBody, windows: Sequence[Window], seconds: float) -> Response:
        transcriber, form = self._transcriber, body.response_format
        segments = [segment for window in windows for segment in window.segments]
        text = transcriber.text_of([token for it in segments for token in it.tokens]).strip()
        if form in ("text", "srt", "vtt"):
            return PlainTextResponse(f"{text}\n" if form == "text" else self._subtitles(segments, form))
        if form == "json":
            return json_response({"text": text})
        listed = [
            {
                **vars(segment),
                "text": transcriber.text_of(segment.tokens),
                "seek": window.seek,
                "temperature": body.temperature,
                **vars(window.quality),
            }
            for window in windows
            for segment in window.segments
        ]
        about = {"task": "transcribe", "language": windows[0].language or "en", "duration": seconds}
        numbered = [{"id": number, **segment} for number, segment in enumerate(listed)]
        return json_response({**about, "text": text, "segments": numbered})

    def _subtitles(self, segments: Sequence[Segment], form: str) -> str:
        def clock(seconds: float) -> str:
            moment = (datetime.min + timedelta(seconds=seconds)).time().isoformat("milliseconds")
            return moment if form == "vtt" else moment.replace(".", ",")

        texts = (self._transcriber.text_of(it.tokens).strip() for it in segments)
        cues = (
            f"{number}\n{clock(it.start)} --> {clock(it.end)}\n{text}\n\n"
            for number, (it, text) in enumerate(zip(segments, texts, strict=True), start=1)
        )
        return "WEBVTT\n\n" * (form == "vtt") + "".join(cues)
