"""The answer to a sound file, in the formats of OpenAI's API."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import BinaryIO

from starlette.concurrency import iterate_in_threadpool, run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response

from sharding.runtime.engine.generation import Options
from sharding.runtime.engine.service import Service
from sharding.runtime.inputs.processor import InputProcessor
from sharding.runtime.inputs.transcription import Segment, Transcriber
from sharding.runtime.server.bodies import TranscriptionBody
from sharding.runtime.server.failures import json_response


class Transcriptions:
    def __init__(self, processor: InputProcessor, service: Service) -> None:
        self.service, self._transcriber = service, Transcriber(processor)
        self._sampling = processor.defaults.greedy()

    async def answer(self, body: TranscriptionBody, file: BinaryIO, request: Request) -> Response:
        transcriber, form = self._transcriber, body.response_format
        sound = await run_in_threadpool(transcriber.listen, file, "the file")
        options, timed = (
            Options(self._sampling.but(temperature=body.temperature)),
            form not in ("json", "text"),
        )
        segments, language = list[Segment](), None
        async for window in iterate_in_threadpool(
            transcriber.windows(self.service, sound, options, body.language, timed)
        ):
            if await request.is_disconnected():
                raise ClientDisconnect
            segments, language = segments + window.segments, window.language
        text = transcriber.text_of([token for it in segments for token in it.tokens]).strip()
        if form in ("text", "srt", "vtt"):
            return PlainTextResponse(f"{text}\n" if form == "text" else self._subtitles(segments, form))
        if form == "json":
            return json_response({"text": text})
        listed = [
            {"id": number, **vars(it), "text": transcriber.text_of(it.tokens)}
            for number, it in enumerate(segments)
        ]
        return json_response(
            {"text": text, "language": language, "duration": sound.seconds, "segments": listed}
        )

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
