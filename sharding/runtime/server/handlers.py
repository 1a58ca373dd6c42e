"""The way of a request through admission, preparation and the loaded model."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import UploadFile

from sharding.runtime.engine.generation import Generation
from sharding.runtime.engine.service import Service
from sharding.runtime.inputs.text_encoder import Row
from sharding.runtime.server import embeddings
from sharding.runtime.server.admission import SMALL_BYTES, TOKEN_BYTES, VECTOR_ELEMENT_BYTES, Pool
from sharding.runtime.server.anthropic_input import MessagesBody
from sharding.runtime.server.anthropic_output import MessageWriter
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
from sharding.runtime.server.completions import Completions
from sharding.runtime.server.cost import has_images, is_heavy
from sharding.runtime.server.encoders import Encoder
from sharding.runtime.server.exchange import Exchange
from sharding.runtime.server.failures import Refusal, json_parts
from sharding.runtime.server.limits import MAX_BODY_BYTES, MAX_SOUND_BYTES, check_texts
from sharding.runtime.server.metrics import Metrics
from sharding.runtime.server.reply import BlockReply, Reply
from sharding.runtime.server.rerank import RerankBody, Reranker
from sharding.runtime.server.responses_input import ResponsesBody
from sharding.runtime.server.responses_output import ResponseWriter
from sharding.runtime.server.tokens import DetokenizeBody, TokenizeBody, Tokens, chat_tokens
from sharding.runtime.server.transcriptions import Transcriptions
from sharding.runtime.server.writers import BlockWriter, new_id
from sharding.theta.layout import Array

_MAX_FIELD_BYTES = 2**16  # of a form
_SOUNDS_AT_ONCE = 16

M = TypeVar("M")


@dataclass(frozen=True)
class Decoder:
    completions: Completions
    service: Service


Model = Decoder | Encoder | Reranker | Transcriptions

_ROUTES = {
    Decoder: "/v1/completions, /v1/chat/completions, /v1/responses and /v1/messages",
    Encoder: "/v1/embeddings",
    Reranker: "/v1/rerank",
    Transcriptions: "/v1/audio/transcriptions",
}


def check_name(asked: str | None, name: str) -> None:
    if asked is not None and asked != name:
        message = f"there is no model `{asked[:200]}` here; this server has `{name}`"
        raise Refusal(message, "model", 404, "model_not_found")


class Handlers:
    def __init__(self, model: Model, name: str, context: int, metrics: Metrics) -> None:
        self._model, self._name, self._context, self._metrics = model, name, context, metrics
        self._light, self._heavy, self._rendering = Pool("light"), Pool("heavy"), Pool("rendering")
        self._images = Pool("images", threads=1)  # one prompt's pixels may take a gigabyte
        self._uploading, self._sounds = asyncio.Lock(), asyncio.Semaphore(_SOUNDS_AT_ONCE)

    async def complete(self, exchange: Exchange) -> None:
        await self._generate(exchange, *await self._read(exchange, TextBody))

    async def chat(self, exchange: Exchange) -> None:
        await self._generate(exchange, *await self._read(exchange, ChatBody))

    async def respond(self, exchange: Exchange) -> None:
        body, pool = await self._read(exchange, ResponsesBody)
        writer = partial(ResponseWriter, body, self._name)
        await self._generate(exchange, await pool.run(body.as_chat), pool, writer)

    async def message(self, exchange: Exchange) -> None:
        body, pool = await self._read(exchange, MessagesBody)
        await self._generate(exchange, await pool.run(body.as_chat), pool, partial(MessageWriter, self._name))

    async def count_tokens(self, exchange: Exchange) -> None:
        body, pool = await self._read(exchange, MessagesBody)
        tokens = await self._chat_tokens(await pool.run(body.as_chat), pool)
        await self._send(exchange, lambda: {"input_tokens": len(tokens)})

    async def tokenize(self, exchange: Exchange) -> None:
        body, pool = await self._read(exchange, TokenizeBody)
        if chat := body.as_chat():
            tokens = await self._chat_tokens(chat, pool)
        else:
            tokens = await pool.run(self._tokens.of_text, body)
        await self._send(exchange, partial(self._tokens.described, tokens, body, exchange.lease), pool)

    async def detokenize(self, exchange: Exchange) -> None:
        body, pool = await self._read(exchange, DetokenizeBody)
        await self._send(exchange, partial(self._tokens.text_of, body, exchange.lease), pool)

    async def embed(self, exchange: Exchange) -> None:
        body, pool = await self._read(exchange, EmbeddingBody)
        encoder = self._needed(Encoder, "gives no embeddings")

        def rows() -> list[Row]:
            exchange.lease.admit(count_of(body.input))
            inputs = listed(body.input, "input")
            check_texts([len(text) for text in inputs if isinstance(text, str)], self._context, "input")
            exchange.lease.reserve(len(inputs) * encoder.width * VECTOR_ELEMENT_BYTES)
            return embeddings.rows_of(body, encoder)

        vectors, usage = await self._encode(exchange, encoder, rows, pool)
        entries = (embeddings.entry_of(index, vector, body) for index, vector in enumerate(vectors))
        data = await self._rendering.run(lambda: list(map(msgspec.json.encode, entries)))
        document = {"object": "list", "model": self._name, "usage": usage}
        await exchange.respond_with_json(json_parts(document, "data", data))

    async def rerank(self, exchange: Exchange) -> None:
        body, pool = await self._read(exchange, RerankBody)
        reranker = self._needed(Reranker, "ranks no documents")

        def rows() -> list[Row]:
            exchange.lease.admit(len(body.documents))
            check_texts([len(body.query) + len(text) for text in body.texts], self._context, "documents")
            return reranker.rows_of(body)

        is_many = len(body.documents) * len(body.query) > SMALL_BYTES  # the query is in every pair
        logits, usage = await self._encode(exchange, reranker.encoder, rows, self._heavy if is_many else pool)
        head = {"id": new_id("rerank"), "model": self._name, "usage": usage}
        await self._send(exchange, lambda: head | {"results": reranker.ranking(body, logits)})

    async def transcribe(self, exchange: Exchange) -> None:
        model = self._needed(Transcriptions, "takes no sound")
        request = exchange.limited(MAX_SOUND_BYTES, self._uploading)
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise _no_file()
        async with request.form(max_files=1, max_fields=32, max_part_size=_MAX_FIELD_BYTES) as form:
            exchange.admit()
            fields = {name: value for name, value in form.items() if name != "file" and value != ""}
            body = checked_body(fields, TranscriptionBody, strict=False)
            check_name(body.model, self._name)
            if not isinstance(file := form.get("file"), UploadFile):
                raise _no_file()
            async with self._sounds:
                exchange.stop_watching()  # a thread reads the file; `answer` looks between its windows
                response = await model.answer(body, file.file, exchange.request, exchange.account)
        await exchange.respond(response)

    async def _read(self, exchange: Exchange, kind: type[B]) -> tuple[B, Pool]:
        """The body, and the pool for one of its size."""
        data = bytearray()
        async for part in exchange.limited(MAX_BODY_BYTES, self._uploading).stream():
            data += part
        exchange.admit()
        pool = self._heavy if len(data) > SMALL_BYTES else self._light
        body = await pool.run(parse_body, data, kind, exchange.lease)
        check_name(body.model, self._name)
        return body, pool

    def _needed(self, kind: type[M], otherwise: str) -> M:
        if not isinstance(self._model, kind):
            raise Refusal(f"`{self._name}` {otherwise}; it answers {_ROUTES[type(self._model)]}", "model")
        return self._model

    @property
    def _tokens(self) -> Tokens:
        match self._model:
            case Decoder(completions=completions):
                return Tokens(lambda: completions.processor.tokenizer, self._context)
            case Transcriptions(processor=processor):
                return Tokens(lambda: processor.tokenizer, self._context)
            case Reranker(encoder=encoder) | (Encoder() as encoder):
                return Tokens(lambda: encoder.texts.uncut_tokenizer, self._context)

    async def _pool_for(self, body: Generating, pool: Pool) -> Pool:
        if has_images(body) if pool is self._light else await pool.run(has_images, body):
            return self._images
        return self._heavy if is_heavy(body) else pool

    async def _chat_tokens(self, body: ChatBody, pool: Pool) -> list[int]:
        processor = self._needed(Decoder, "takes no conversation").completions.processor
        return await (await self._pool_for(body, pool)).run(chat_tokens, body, processor)

    async def _generate(
        self,
        exchange: Exchange,
        body: TextBody | ChatBody,
        pool: Pool,
        writer: Callable[[Generation], BlockWriter] | None = None,
    ) -> None:
        model = self._needed(Decoder, "generates no text")
        order = await (await self._pool_for(body, pool)).run(model.completions.order, body, exchange.lease)
        generations, began = list(order.choices), time.perf_counter()
        reply = (
            BlockReply(order, await pool.run(writer, generations[0]), exchange, self._rendering)
            if writer
            else Reply(order, self._name, exchange, self._rendering)
        )
        try:
            await reply.send(model.service)
        finally:
            self._metrics.count_generations(generations, began)
            exchange.account.add(generations, body.n)

    async def _encode(
        self, exchange: Exchange, encoder: Encoder, rows: Callable[[], Sequence[Row]], pool: Pool
    ) -> tuple[list[Array], dict[str, int]]:
        """A result for each row, and the usage."""
        batches = await pool.run(lambda: encoder.batches(rows()))
        exchange.lease.reserve(batches.tokens * TOKEN_BYTES)
        exchange.account.prompt_tokens, exchange.account.started = batches.tokens, time.perf_counter()
        return await encoder.results(batches), dict.fromkeys(
            ("prompt_tokens", "total_tokens"), batches.tokens
        )

    async def _send(self, exchange: Exchange, document: Callable[[], Any], pool: Pool | None = None) -> None:
        data = await (pool or self._rendering).run(lambda: msgspec.json.encode(document()))
        await exchange.respond_with_json([data])


def _no_file() -> Refusal:
    return Refusal("send the sound as `file`, in multipart/form-data", "file")
