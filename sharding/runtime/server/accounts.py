"""Every request's id, and its line in the log and its share of the metrics once it has ended."""

import logging
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sharding.runtime.engine.generation import Generation
from sharding.runtime.server.logs import log
from sharding.runtime.server.metrics import Metrics

OPEN_ROUTES = ("/health", "/metrics")  # they need no key, and are asked too often to be logged
CLIENT_LEFT = 499  # as nginx logs it
_USABLE_ID = re.compile(r"[ -~]{1,200}")


@dataclass
class Account:
    """What a request has cost. Its times are those of `time.perf_counter`."""

    id: str
    arrived: float = field(default_factory=time.perf_counter)
    route: str | None = None  # never the path, which is the client's text
    status: int = CLIENT_LEFT  # that of an error in a stream, if there was one
    error: str | None = None  # its code
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    new_tokens: int | None = None
    started: float | None = None  # the model's work on it
    first_token: float | None = None

    def add(self, generations: Sequence[Generation], choices: int = 1) -> None:
        """So many `choices` in a row have one prompt."""
        firsts = generations[::choices]
        self.prompt_tokens = sum(it.request.asked_tokens for it in firsts)
        self.cached_tokens = sum(it.reused for it in firsts)
        self.new_tokens = sum(len(it.tokens) for it in generations)
        self.started = min((at for it in generations for at in it.request.admissions[:1]), default=None)
        self.first_token = min((at for it in generations for at in it.times[:1]), default=None)

    def after_arrival(self, moment: float | None) -> float | None:
        return None if moment is None else round(moment - self.arrived, 4)


class Accounting:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        account = scope["account"] = Account(given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12))

        async def noted(message: Message) -> None:
            if "status" in message:
                account.status = message["status"]
                ids = [(name, account.id.encode()) for name in (b"x-request-id", b"request-id")]
                message = {**message, "headers": [*message["headers"], *ids]}
            await send(message)

        try:
            await self._app(scope, receive, noted)
        finally:
            if scope["path"] not in OPEN_ROUTES:
                self._settle(account, scope["method"])

    def _settle(self, account: Account, method: str) -> None:
        seconds = time.perf_counter() - account.arrived
        if account.route:
            self._metrics.count_response(account.route, account.status, seconds)
        log(
            "request",
            "",
            logging.WARNING if account.status >= 500 else logging.INFO,
            id=account.id,
            method=method[:16],
            route=account.route or "other",
            status=account.status,
            error=account.error,
            prompt_tokens=account.prompt_tokens,
            cached_tokens=account.cached_tokens,
            completion_tokens=account.new_tokens,
            waiting_seconds=account.after_arrival(account.started),
            first_token_seconds=account.after_arrival(account.first_token),
            total_seconds=round(seconds, 4),
        )
