"""The routes, and the limits that every request passes."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sharding.runtime.engine.service import Service
from sharding.runtime.server.bodies import (
    B,
    ChatBody,
    EmbeddingBody,
    Generating,
    TextBody,
    TranscriptionBody,
    checked_body,
    listed,
    parse_body,
)
from sharding.runtime.server.completions import Completions, Order
from sharding.runtime.server.embeddings import Embeddings
from sharding.runtime.server.failures import Refusal, json_response, refusal_of
from sharding.runtime.server.metrics import Metrics
from sharding.runtime.server.reply import Reply, until_gone
from sharding.runtime.server.transcriptions import Transcriptions

MAX_BODY_BYTES, MAX_SOUND_BYTES = 16 * 2**20, 128 * 2**20
BODY_SECONDS = 60

Handler = Callable[[Request, Send], Awaitable[None]]


@dataclass(frozen=True)
class Policy:
    name: str
    api_key: str | None
    max_requests: int  # running and waiting; each choice, or each text to embed, counts as one


@dataclass(frozen=True)
class Decoder:
    completions: Completions
    service: Service


_ROUTES = {
    Decoder: "/v1/completions and /v1/chat/completions",
    Embeddings: "/v1/embeddings",
    Transcriptions: "/v1/audio/transcriptions",
}


class Api:
    def __init__(self, model: Decoder | Embeddings | Transcriptions, policy: Policy, context: int) -> None:
        self._model, self._policy = model, policy
        self._metrics = Metrics(None if isinstance(model, Embeddings) else model.service.engine)
        self._card = {"id": policy.name, "object": "model", "created": int(time.time()), "owned_by": "shardc"}
        self._card["max_model_len"] = context
        self._requests = 0

    @property
    def failure(self) -> Exception | None:
        """What has made the model unusable."""
        return (self._model if isinstance(self._model, Embeddings) else self._model.service).failure

    def app(self) -> ASGIApp:
        guarded: list[tuple[str, str, Handler]] = [
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{name:path}", self._models),
            ("POST", "/v1/completions", self._complete),
            ("POST", "/v1/chat/completions", self._chat),
            ("POST", "/v1/embeddings", self._embed),
            ("POST", "/v1/audio/transcriptions", self._transcribe),
        ]
        routes = [
            Route(path, _Guarded(partial(self._guard, handler)), methods=[method])
            for method, path, handler in guarded
        ]
        routes += [Route("/health", self._health), Route("/metrics", self._report)]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refuse})

    async def _health(self, _: Request) -> Response:
        return (
            Refusal("the model has failed", status=503).response()
            if self.failure
            else json_response({"status": "ok"})
        )

    async def _report(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _guard(self, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if "status" in message:
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        request = Request(scope, receive)
        try:
            self._check_key(request)
            await handler(request, counted)
        except ClientDisconnect:
            pass
        except Exception as error:
            await refusal_of(error).response()(scope, receive, counted)

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if (wanted := self._policy.api_key) and not secrets.compare_digest(given, wanted.encode()):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise Refusal(message, status=401, code="invalid_api_key")

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._policy.name):
            message = f"there is no model `{name}` here; this server has `{self._policy.name}`"
            raise Refusal(message, "model", 404, "model_not_found")

    async def _read(self, request: Request, kind: type[B]) -> B:
        body = parse_body(await self._bytes(request, MAX_BODY_BYTES), kind)
        self._check_name(body.model)
        return body

    async def _bytes(self, request: Request, most: int) -> bytes:
        size, data = int(request.headers.get("content-length", 0)), bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                chunks = request.stream()
                while max(size, len(data)) <= most and (chunk := await anext(chunks)):
                    data += chunk
        except TimeoutError:
            raise Refusal(f"the body did not arrive within {BODY_SECONDS} s", status=408) from None
        if max(size, len(data)) > most:
            raise Refusal(f"the body is past the limit of {most} bytes", status=413)
        return bytes(data)

    def _other_kind(self, what: str) -> Refusal:
        return Refusal(f"`{self._policy.name}` {what}; it answers {_ROUTES[type(self._model)]}", "model")

    @contextmanager
    def _admitted(self, count: int) -> Iterator[None]:
        most = self._policy.max_requests
        if count > most:
            raise Refusal(f"this asks for {count} answers, and the server takes {most} at a time")
        if self._requests + count > most:
            message = f"the server is full: it takes {most} requests at a time; try again soon"
            raise Refusal(message, status=429, code="queue_full")
        self._requests += count
        try:
            yield
        finally:
            self._requests -= count

    async def _models(self, request: Request, send: Send) -> None:
        self._check_name(name := request.path_params.get("name"))
        await _answer(self._card if name else {"object": "list", "data": [self._card]}, request, send)

    async def _complete(self, request: Request, send: Send) -> None:
        body = await self._read(request, TextBody)
        await self._generate(Completions.of_text, body, len(listed(body.prompt, "prompt")), request, send)

    async def _chat(self, request: Request, send: Send) -> None:
        await self._generate(Completions.of_chat, await self._read(request, ChatBody), 1, request, send)

    async def _generate(
        self,
        prepare: Callable[[Completions, Any], Order],
        body: Generating,
        prompts: int,
        request: Request,
        send: Send,
    ) -> None:
        if not isinstance(self._model, Decoder):
            raise self._other_kind("generates no text")
        with self._admitted(prompts * body.n):
            order = await run_in_threadpool(prepare, self._model.completions, body)
            reply = Reply(order, self._policy.name, self._model.service, self._metrics)
            await reply(request.scope, request.receive, send)

    async def _embed(self, request: Request, send: Send) -> None:
        body = await self._read(request, EmbeddingBody)
        if not isinstance(self._model, Embeddings):
            raise self._other_kind("gives no embeddings")
        with self._admitted(len(listed(body.input, "input"))):
            order, calls, tokens = await run_in_threadpool(self._model.calls_of, body)
            work = asyncio.create_task(self._model.data_of(body, order, calls))
            gone = asyncio.create_task(until_gone(request.receive))
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            gone.cancel()
            if work.cancel():
                raise ClientDisconnect
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        document = {"object": "list", "data": work.result(), "model": self._policy.name, "usage": usage}
        await _answer(document, request, send)

    async def _transcribe(self, request: Request, send: Send) -> None:
        if not isinstance(self._model, Transcriptions):
            raise self._other_kind("takes no sound")
        with self._admitted(1):
            data = await self._bytes(request, MAX_SOUND_BYTES)

            async def again() -> Message:
                return {"type": "http.request", "body": data}

            async with Request(request.scope, again).form(max_files=1, max_fields=32) as form:
                fields = {name: it for name, it in form.items() if name != "file" and it != ""}
                body = checked_body(fields, TranscriptionBody, strict=False)
                self._check_name(body.model)
                if not isinstance(file := form.get("file"), UploadFile):
                    raise Refusal("send the sound as `file`, in multipart/form-data", "file")
                response = await self._model.answer(body, file.file, request)
        await response(request.scope, request.receive, send)


@dataclass(frozen=True)
class _Guarded:
    """Starlette takes a function for a view that returns a response, and an object for an application."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


async def _answer(document: object, request: Request, send: Send) -> None:
    await json_response(document)(request.scope, request.receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return Refusal(
        f"{request.method} {request.url.path}: {error.detail}", status=error.status_code
    ).response()
