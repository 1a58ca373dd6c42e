"""The routes, who may use them, and whether the server takes requests."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from sharding.runtime.server.accounts import CLIENT_LEFT, Accounting
from sharding.runtime.server.admission import Admission, Lease
from sharding.runtime.server.connections import SPARE_CONNECTIONS, most_connections
from sharding.runtime.server.encoders import Encoder
from sharding.runtime.server.exchange import Exchange
from sharding.runtime.server.failures import Refusal, json_response, refusal_of
from sharding.runtime.server.handlers import Handlers, Model, check_name
from sharding.runtime.server.metrics import Metrics
from sharding.runtime.server.rerank import Reranker

_IDLE_CONNECTIONS = 1024  # beside those of the requests

Handler = Callable[[Handlers, Exchange], Awaitable[None]]

_POSTS: dict[str, Handler] = {
    "/v1/completions": Handlers.complete,
    "/v1/chat/completions": Handlers.chat,
    "/v1/responses": Handlers.respond,
    "/v1/messages": Handlers.message,
    "/v1/messages/count_tokens": Handlers.count_tokens,
    "/v1/embeddings": Handlers.embed,
    "/v1/rerank": Handlers.rerank,
    "/v2/rerank": Handlers.rerank,
    "/v1/audio/transcriptions": Handlers.transcribe,
    "/tokenize": Handlers.tokenize,
    "/detokenize": Handlers.detokenize,
}


@dataclass(frozen=True)
class Policy:
    """What the operator has chosen."""

    name: str
    api_key: str | None
    max_requests: int  # running and waiting; each choice, or each text to embed, counts as one
    shutdown_seconds: float = 20  # for open requests to finish after a signal
    origins: Sequence[str] = ()  # of the web pages that may call it
    chat_template: str | None = None
    fits_max_tokens: bool = False


def shutting_down() -> Refusal:
    return Refusal("the server is shutting down; send the request again", status=503, code="draining")


class Api:
    def __init__(self, model: Model | None, policy: Policy, context: int = 0) -> None:
        """Without a model, it answers 503 until `open` gives it one."""
        self.policy, self.is_draining = policy, False
        self._model, self._context, self._metrics = model, context, Metrics()
        self._handlers: Handlers | None = None
        self._card = {"id": policy.name, "object": "model", "created": int(time.time()), "owned_by": "shardc"}
        self.max_connections = most_connections(policy.max_requests + _IDLE_CONNECTIONS)
        self._admission = Admission(policy.max_requests, self.max_connections - SPARE_CONNECTIONS)
        self._open: set[Exchange] = set()
        if model:
            self.open(model, context, None)

    def open(self, model: Model, context: int, weights: str | None) -> None:
        """From any thread. `weights` is their identity."""
        self._model, self._context = model, context
        self._card |= {"max_model_len": context, "weights": weights}
        service = None if isinstance(model, Encoder | Reranker) else model.service
        self._metrics.watch(service, self.policy.name, weights)
        self._handlers = Handlers(model, self.policy.name, context, self._metrics)

    @property
    def failure(self) -> Exception | None:
        """What has made the model unusable."""
        model = self._model.encoder if isinstance(self._model, Reranker) else self._model
        if model is None:
            return None
        return (model if isinstance(model, Encoder) else model.service).failure

    @property
    def is_idle(self) -> bool:
        return not self._open

    def interrupt_all(self, error: Exception) -> None:
        """Every open request is answered with this error."""
        refusal = refusal_of(error, self._context)
        for exchange in self._open:
            exchange.interrupt(refusal)

    def app(self) -> ASGIApp:
        guarded: list[tuple[str, str, Handler]] = [
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{name:path}", self._models),
            *(("POST", path, handler) for path, handler in _POSTS.items()),
        ]
        routes = [
            Route(path, _Guarded(partial(self._guard, path.replace(":path", ""), handler)), methods=[method])
            for method, path, handler in guarded
        ]
        routes += [Route("/health", self._health), Route("/metrics", self._report)]
        app: ASGIApp = Starlette(routes=routes, exception_handlers={HTTPException: _refuse})
        if origins := self.policy.origins:
            app = CORSMiddleware(
                app, origins, ["GET", "POST"], ["*"], expose_headers=["X-Request-Id", "Retry-After"]
            )
        return Accounting(app, self._metrics)

    def _ready_handlers(self) -> Handlers:
        if self.is_draining:
            raise shutting_down()
        if self._handlers is None:
            raise Refusal("the model is loading; try again soon", status=503, code="loading")
        return self._handlers

    async def _health(self, _: Request) -> Response:
        if self.failure:
            return Refusal("the model has failed", status=503, code="failed").response()
        try:
            self._ready_handlers()
        except Refusal as refusal:
            return refusal.response()
        return json_response({"status": "ok"})

    async def _report(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _guard(self, route: str, handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        self._open.add(exchange := Exchange(scope, receive, send, Lease(self._admission)))
        exchange.account.route = route
        try:
            self._check_key(exchange.request)
            await exchange.handle(partial(handler, self._ready_handlers()))
        except ClientDisconnect:
            exchange.account.status = CLIENT_LEFT
        except Exception as error:
            await exchange.refuse(refusal_of(error, self._context))
        finally:
            self._open.remove(exchange)

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = (key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        if (wanted := self.policy.api_key) and not any(
            secrets.compare_digest(it.strip().encode("latin-1"), wanted.encode()) for it in given
        ):
            message = (
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or as `x-api-key`"
            )
            raise Refusal(message, status=401, code="invalid_api_key")

    async def _models(self, _: Handlers, exchange: Exchange) -> None:
        check_name(name := exchange.request.path_params.get("name"), self.policy.name)
        await exchange.respond(
            json_response(self._card if name else {"object": "list", "data": [self._card]})
        )


@dataclass(frozen=True)
class _Guarded:
    """Starlette takes a function for a view that returns a response, and an object for an application."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    return Refusal(f"{request.method} {path}: {error.detail}", status=error.status_code).response(path)
