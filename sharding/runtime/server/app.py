"""The routes, and the way of a request through admission, preparation and the model."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sharding.runtime.engine.service import Service
from sharding.runtime.server.admission import (
    SMALL_BYTES,
    TOKEN_BYTES,
    VECTOR_ELEMENT_BYTES,
    Admission,
    Lease,
    Pool,
)
from sharding.runtime.server.bodies import (
    B,
    ChatBody,
    EmbeddingBody,
    Generating,
    TextBody,
    TranscriptionBody,
    checked_body,
    count_of,
    listed,
    parse_body,
)
from sharding.runtime.server.completions import Completions, Order
from sharding.runtime.server.connections import SPARE_CONNECTIONS, most_connections
from sharding.runtime.server.cost import has_images, is_heavy
from sharding.runtime.server.embeddings import Embeddings
from sharding.runtime.server.exchange import Exchange
from sharding.runtime.server.failures import Refusal, json_parts, json_response, refusal_of
from sharding.runtime.server.limits import MAX_BODY_BYTES, MAX_SOUND_BYTES, check_texts
from sharding.runtime.server.metrics import Metrics
from sharding.runtime.server.reply import Reply
from sharding.runtime.server.transcriptions import Transcriptions

_IDLE_CONNECTIONS = 1024  # beside those of the requests
_MAX_FIELD_BYTES = 2**16  # of a form
_SOUNDS_AT_ONCE = 16

Handler = Callable[[Exchange], Awaitable[None]]


@dataclass(frozen=True)
class Policy:
    """What the operator has chosen."""

    name: str
    api_key: str | None
    max_requests: int  # running and waiting; each choice, or each text to embed, counts as one
    shutdown_seconds: float = 20  # for open requests to finish after a signal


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
        self._model, self.policy, self._context = model, policy, context
        self._metrics = Metrics(None if isinstance(model, Embeddings) else model.service)
        self._card = {"id": policy.name, "object": "model", "created": int(time.time()), "owned_by": "shardc"}
        self._card["max_model_len"] = context
        self.max_connections = most_connections(policy.max_requests + _IDLE_CONNECTIONS)
        self._admission = Admission(policy.max_requests, self.max_connections - SPARE_CONNECTIONS)
        self._light, self._heavy, self._rendering = Pool("light"), Pool("heavy"), Pool("rendering")
        self._images = Pool("images", threads=1)  # one prompt's pixels may take a gigabyte
        self._uploading, self._sounds = asyncio.Lock(), asyncio.Semaphore(_SOUNDS_AT_ONCE)
        self._open: set[Exchange] = set()

    @property
    def failure(self) -> Exception | None:
        """What has made the model unusable."""
        return (self._model if isinstance(self._model, Embeddings) else self._model.service).failure

    def interrupt_all(self, error: Exception) -> None:
        """Every open request is answered with this error."""
        refusal = refusal_of(error, self._context)
        for exchange in self._open:
            exchange.interrupt(refusal)

    def app(self) -> ASGIApp:
        guarded: list[tuple[str, str, Handler]] = [
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{name:path}", self._models),
            ("POST", "/v1/completions", partial(self._generate, TextBody, Completions.of_text)),
            ("POST", "/v1/chat/completions", partial(self._generate, ChatBody, Completions.of_chat)),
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

        self._open.add(exchange := Exchange(scope, receive, counted, Lease(self._admission)))
        try:
            self._check_key(exchange.request)
            await exchange.handle(handler)
        except ClientDisconnect:
            pass
        except Exception as error:
            await exchange.refuse(refusal_of(error, self._context))
        finally:
            self._open.remove(exchange)

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if (wanted := self.policy.api_key) and not secrets.compare_digest(given, wanted.encode()):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise Refusal(message, status=401, code="invalid_api_key")

    def _check_name(self, name: str | None) -> None:
        if name is not None and name != self.policy.name:
            message = f"there is no model `{name[:200]}` here; this server has `{self.policy.name}`"
            raise Refusal(message, "model", 404, "model_not_found")

    async def _read(self, exchange: Exchange, kind: type[B]) -> tuple[B, Pool]:
        """The body, and the pool for one of its size."""
        data = bytearray()
        async for part in exchange.limited(MAX_BODY_BYTES, self._uploading).stream():
            data += part
        exchange.admit()
        pool = self._heavy if len(data) > SMALL_BYTES else self._light
        body = await pool.run(parse_body, data, kind, exchange.lease)
        self._check_name(body.model)
        return body, pool

    def _other_kind(self, what: str) -> Refusal:
        return Refusal(f"`{self.policy.name}` {what}; it answers {_ROUTES[type(self._model)]}", "model")

    async def _models(self, exchange: Exchange) -> None:
        self._check_name(name := exchange.request.path_params.get("name"))
        await exchange.respond(
            json_response(self._card if name else {"object": "list", "data": [self._card]})
        )

    async def _generate(
        self, kind: type[Generating], prepare: Callable[[Completions, Any, Lease], Order], exchange: Exchange
    ) -> None:
        body, pool = await self._read(exchange, kind)
        if not isinstance(self._model, Decoder):
            raise self._other_kind("generates no text")
        if has_images(body) if pool is self._light else await pool.run(has_images, body):
            pool = self._images
        elif is_heavy(body):
            pool = self._heavy
        order = await pool.run(prepare, self._model.completions, body, exchange.lease)
        began = time.perf_counter()
        try:
            await Reply(order, self.policy.name, exchange, self._rendering).send(self._model.service)
        finally:
            self._metrics.count_generations(list(order.choices), began)

    async def _embed(self, exchange: Exchange) -> None:
        body, pool = await self._read(exchange, EmbeddingBody)
        if not isinstance(model := self._model, Embeddings):
            raise self._other_kind("gives no embeddings")

        def prepare() -> Any:
            exchange.lease.admit(count_of(body.input))
            inputs = listed(body.input, "input")
            check_texts([len(text) for text in inputs if isinstance(text, str)], self._context, "input")
            exchange.lease.reserve(len(inputs) * int(model.width) * VECTOR_ELEMENT_BYTES)
            return model.calls_of(body)

        order, calls, tokens = await pool.run(prepare)
        exchange.lease.reserve(tokens * TOKEN_BYTES)
        entries = await model.data_of(body, order, calls)
        data = await self._rendering.run(lambda: [msgspec.json.encode(entry) for entry in entries])
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        document = {"object": "list", "model": self.policy.name, "usage": usage}
        await exchange.respond_with_json(json_parts(document, "data", data))

    async def _transcribe(self, exchange: Exchange) -> None:
        if not isinstance(self._model, Transcriptions):
            raise self._other_kind("takes no sound")
        request = exchange.limited(MAX_SOUND_BYTES, self._uploading)
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise _no_file()
        async with request.form(max_files=1, max_fields=32, max_part_size=_MAX_FIELD_BYTES) as form:
            exchange.admit()
            fields = {name: value for name, value in form.items() if name != "file" and value != ""}
            body = checked_body(fields, TranscriptionBody, strict=False)
            self._check_name(body.model)
            if not isinstance(file := form.get("file"), UploadFile):
                raise _no_file()
            async with self._sounds:
                exchange.stop_watching()  # a thread reads the file; `answer` looks between its windows
                response = await self._model.answer(body, file.file, exchange.request)
        await exchange.respond(response)


@dataclass(frozen=True)
class _Guarded:
    """Starlette takes a function for a view that returns a response, and an object for an application."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


def _no_file() -> Refusal:
    return Refusal("send the sound as `file`, in multipart/form-data", "file")


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return Refusal(
        f"{request.method} {request.scope['path']}: {error.detail}", status=error.status_code
    ).response()
