"""The response to a completion or a chat. It lasts as long as its generations, and they as long as it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sharding.runtime.engine.generation import Delta
from sharding.runtime.engine.service import Service
from sharding.runtime.server.bodies import ChatBody
from sharding.runtime.server.completions import Order
from sharding.runtime.server.failures import json_response, refusal_of
from sharding.runtime.server.metrics import Metrics

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


async def until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Reply:
    def __init__(self, order: Order, model: str, service: Service, metrics: Metrics) -> None:
        self._order, self._service, self._metrics = order, service, metrics
        self._indices = {generation: index for index, generation in enumerate(order.choices)}
        is_chat = isinstance(order.body, ChatBody)
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * order.body.stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, generations, began = asyncio.get_running_loop(), list(self._indices), time.perf_counter()
        news: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        def deliver(piece: Delta | Exception) -> None:
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(news.put_nowait, piece)

        def leave(_: object) -> None:
            self._service.cancel(generations)
            news.put_nowait(ClientDisconnect())

        self._service.submit(generations, deliver, self._order.body.stream)
        watch = asyncio.create_task(until_gone(receive))
        watch.add_done_callback(leave)
        try:
            choices = self._choices(news)
            if self._order.body.stream:
                await self._stream(choices, send)
            else:
                await (await self._whole(choices))(scope, receive, send)
        finally:
            watch.cancel()
            self._metrics.count_generations(generations, began)

    async def _choices(self, news: asyncio.Queue[Delta | Exception]) -> AsyncIterator[dict[str, Any]]:
        unfinished = len(self._indices)
        while unfinished:
            if isinstance(piece := await news.get(), Exception):
                raise piece
            unfinished -= bool(piece.finish)
            yield {
                "index": self._indices[piece.generation],
                **self._order.choices[piece.generation].of(piece),
            }

    async def _whole(self, choices: AsyncIterator[dict[str, Any]]) -> Response:
        ordered = sorted([choice async for choice in choices], key=lambda choice: choice["index"])
        return json_response({**self._head, "choices": ordered, "usage": self._usage()})

    async def _stream(self, choices: AsyncIterator[dict[str, Any]], send: Send) -> None:
        async def emit(document: object) -> None:
            body = b"data: %b\n\n" % msgspec.json.encode(document)
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await asyncio.sleep(0)  # else, during a backlog, the loop never sees the client leave

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async for choice in choices:
                await emit({**self._head, "choices": [choice]})
            if self._order.body.stream_options.include_usage:
                await emit({**self._head, "choices": [], "usage": self._usage()})
        except ClientDisconnect:
            return
        except Exception as error:  # the status has gone out
            await emit(refusal_of(error).document())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _usage(self) -> dict[str, Any]:
        generations = list(self._indices)
        firsts = generations[:: self._order.body.n]
        prompt, new = sum(it.request.asked_tokens for it in firsts), sum(len(it.tokens) for it in generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(it.reused for it in firsts)},
        }
