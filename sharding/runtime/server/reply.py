"""The response to a request for text. It lasts as long as its generations, and they as long as it."""

import asyncio
import secrets
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

import msgspec

from sharding.runtime.engine.generation import Delta, Generation
from sharding.runtime.engine.service import Service
from sharding.runtime.server.admission import LOGPROB_BYTES, Pool
from sharding.runtime.server.bodies import ChatBody
from sharding.runtime.server.completions import Order
from sharding.runtime.server.exchange import Exchange
from sharding.runtime.server.failures import json_parts
from sharding.runtime.server.writers import BlockWriter, Event

MAX_BACKLOG = 1024  # pieces that the client has not taken; past them, its generations pause
_INLINE_WORK = 256  # log-probabilities or characters; a thread renders more


class Backlog:
    """A job's pieces on their way from the engine's thread to the event loop, with back-pressure."""

    def __init__(self, service: Service, order: Order) -> None:
        self._service, self._loop = service, asyncio.get_running_loop()
        self._pieces: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._is_paused = False
        # Log-probabilities always come piece by piece, so that their memory is counted as it grows.
        streams = order.body.stream or order.logprobs_per_token > 0
        self.job = service.submit(list(order.choices), self._deliver, streams)

    async def take(self) -> Delta:
        if self._is_paused and self._pieces.qsize() < MAX_BACKLOG // 2:
            self._is_paused = False
            self._service.resume(self.job)
        if isinstance(piece := await self._pieces.get(), Exception):
            raise piece
        return piece

    def _deliver(self, piece: Delta | Exception) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._put, piece)

    def _put(self, piece: Delta | Exception) -> None:
        self._pieces.put_nowait(piece)
        if not self._is_paused and self._pieces.qsize() >= MAX_BACKLOG:
            self._is_paused = True
            self._service.pause(self.job)


class Reply:
    def __init__(self, order: Order, model: str, exchange: Exchange, rendering: Pool) -> None:
        self._order, self._exchange, self._rendering = order, exchange, rendering
        self._indices = {generation: index for index, generation in enumerate(order.choices)}
        chat_kind = "chat.completion.chunk" if order.body.stream else "chat.completion"
        is_chat = isinstance(order.body, ChatBody)
        self._head: dict[str, object] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def send(self, service: Service) -> None:
        backlog = Backlog(service, self._order)
        try:
            await (self._stream if self._order.body.stream else self._whole)(self._pieces(backlog))
        finally:
            service.cancel(backlog.job)

    async def _pieces(self, backlog: Backlog) -> AsyncIterator[Delta]:
        """Of the choices that echo one prompt, only the first scores it. The others wait for that."""
        scorers, unfinished = self._order.scorers, len(self._indices)
        waiting: dict[Generation, list[Delta]] = {scorer: [] for scorer in scorers.values()}
        while unfinished:
            piece = await backlog.take()
            unfinished -= bool(piece.finish)
            if (scorer := scorers.get(piece.generation)) in waiting:
                waiting[scorer].append(piece)
            else:
                for ready in (piece, *waiting.pop(piece.generation, ())):
                    yield ready

    async def _whole(self, pieces: AsyncIterator[Delta]) -> None:
        gathered: defaultdict[Generation, list[Delta]] = defaultdict(list)
        async for piece in pieces:
            scores = min(len(piece.scores), len(piece.generation.tokens))  # a prompt's were counted before
            self._exchange.lease.reserve(scores * self._order.logprobs_per_token * LOGPROB_BYTES)
            gathered[piece.generation].append(piece)
        choices = []
        for generation in self._indices:
            choices.append(await self._rendered(gathered.pop(generation)))
            await asyncio.sleep(0)
        await self._exchange.respond_with_json(json_parts(self._head | self._usage(), "choices", choices))

    async def _stream(self, pieces: AsyncIterator[Delta]) -> None:
        await self._exchange.begin_events()
        async for piece in pieces:
            choice = await self._rendered([piece])
            await self._exchange.send_event(json_parts(self._head, "choices", [choice]))
        if self._order.body.stream_options.include_usage:
            await self._exchange.send_event(json_parts(self._head | self._usage(), "choices", []))
        await self._exchange.end_events()

    async def _rendered(self, pieces: list[Delta]) -> bytes:
        """Consecutive pieces of a generation, as the JSON of one choice."""
        last = pieces[-1]
        choice = self._order.choices[last.generation]

        def render() -> bytes:
            scores = [score for piece in pieces for score in piece.scores]
            joined = last._replace(parts=[part for piece in pieces for part in piece.parts], scores=scores)
            return msgspec.json.encode({"index": self._indices[last.generation], **choice.of(joined)})

        work = _characters(last) + len(last.scores) * self._order.logprobs_per_token + choice.carried_work
        return render() if len(pieces) == 1 and work <= _INLINE_WORK else await self._rendering.run(render)

    def _usage(self) -> dict[str, object]:
        generations = list(self._indices)
        firsts = generations[:: self._order.body.n]
        prompt = sum(generation.request.asked_tokens for generation in firsts)
        new = sum(len(generation.tokens) for generation in generations)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(generation.reused for generation in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(it.reasoning_tokens for it in generations),
                "accepted_prediction_tokens": sum(it.accepted for it in generations),
                "rejected_prediction_tokens": sum(it.drafted - it.accepted for it in generations),
            },
        }
        return {"usage": usage}


class BlockReply:
    """That of an API with one answer, and named events."""

    def __init__(self, order: Order, writer: BlockWriter, exchange: Exchange, rendering: Pool) -> None:
        self._order, self._writer, self._exchange, self._rendering = order, writer, exchange, rendering

    async def send(self, service: Service) -> None:
        backlog = Backlog(service, self._order)
        try:
            await (self._stream if self._order.body.stream else self._whole)(backlog)
        finally:
            service.cancel(backlog.job)

    async def _whole(self, backlog: Backlog) -> None:
        piece = await backlog.take()

        def render() -> bytes:
            deque(self._writer.events(piece.parts, is_last=True), maxlen=0)
            return msgspec.json.encode(self._writer.document())

        await self._exchange.respond_with_json([await self._rendering.run(render)])

    async def _stream(self, backlog: Backlog) -> None:
        writer, exchange = self._writer, self._exchange
        await exchange.begin_events(lambda refusal: _framed([writer.failure(refusal)]))
        await exchange.send_events([await self._rendering.run(_framed, writer.begin())])
        while not (piece := await backlog.take()).finish:
            events, is_short = writer.events(piece.parts, is_last=False), _characters(piece) <= _INLINE_WORK
            await exchange.send_events(
                [_framed(events) if is_short else await self._rendering.run(_framed, events)]
            )
        await exchange.end_events(
            await self._rendering.run(_framed, writer.events(piece.parts, is_last=True))
        )


def _framed(events: Iterable[Event]) -> bytes:
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (it["type"].encode(), msgspec.json.encode(it)) for it in events
    )


def _characters(piece: Delta) -> int:
    return sum(len(part.text) for part in piece.parts)
