"""Requests at and past each limit, clients that stall, and requests of a usual and of a tenfold size."""

import base64
import io
import select
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import soundfile
from PIL import Image

from sharding.runtime.server import limits
from sharding.runtime.server.connections import HEADER_SECONDS, WRITE_SECONDS
from sharding.runtime.server.exchange import BODY_SECONDS
from tests.server import heavy_schemas
from tests.support.manual import ROOT

from .bundles import CONTEXT, VOCABULARY
from .watching import Post, Server

Load = Callable[[Server], str]


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Post | Load]  # before the clock starts
    outcome: str  # one that begins with 4 is a refusal
    model: str = "decoder"
    most_bytes: int | None = None


def prose(characters: int) -> str:
    page = (ROOT / "docs/serving.md").read_text()
    return (page * (characters // len(page) + 1))[:characters]


def completion(prompt: object = "a", **more: object) -> Post:
    return Post.of("completions", **{"prompt": prompt, "max_tokens": 4, "ignore_eos": True, **more})


def chat(content: object = "Hello", count: int = 1, **more: object) -> Post:
    messages = [{"role": "user", "content": content}] * count
    return Post.of("chat/completions", **{"messages": messages, "max_tokens": 4, **more})


def held_to(schema: dict, **more: object) -> Post:
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return chat(response_format=form, max_tokens=40, **more)


def forced(schema: dict) -> Post:
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    return chat(tools=tools, tool_choice="required")


def strict_tools(count: int) -> list[dict]:
    function = {"parameters": heavy_schemas.optional(5), "strict": True}
    return [{"type": "function", "function": {"name": f"f{number}", **function}} for number in range(count)]


def response(items: list[dict]) -> Post:
    return Post.of("responses", input=items, max_output_tokens=4)


def message(content: object, route: str = "") -> Post:
    return Post.of(f"messages{route}", messages=[{"role": "user", "content": content}], max_tokens=4)


def bias(count: int) -> dict[int, float]:
    return dict.fromkeys(range(count), 0.5)


def embedding(texts: object) -> Post:
    return Post.of("embeddings", input=texts)


def image(width: int, height: int, count: int = 1) -> Post:
    Image.new("RGB", (width, height), "red").save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return chat([{"type": "image_url", "image_url": {"url": url}}] * count)


def sound(seconds: int, language: str = "en") -> Post:
    tone = np.sin(np.arange(16_000) * 2 * np.pi * 440 / 16_000) / 4
    with soundfile.SoundFile(file := io.BytesIO(), "w", 16_000, 1, format="FLAC") as writer:
        for _ in range(seconds):
            writer.write(tone)
    return form(file.getvalue(), language)


def form(file: bytes, language: str = "en") -> Post:
    head = b"--cut-here\r\nContent-Disposition: form-data; name="
    fields = b'%b"language"\r\n\r\n%b\r\n%b"file"; filename="a"\r\n\r\n' % (head, language.encode(), head)
    body = fields + file + b"\r\n--cut-here--\r\n"
    return Post("audio/transcriptions", body, "multipart/form-data; boundary=cut-here")


def together(post: Post, count: int, allowed: set[int]) -> Load:
    def load(server: Server) -> str:
        with ThreadPoolExecutor(count) as clients:
            statuses = Counter(clients.map(server.status_of, [post] * count))
        return "answered" if statuses.keys() <= allowed else str(dict(statuses))

    return load


def abandoned(post: Post, count: int = 1, seconds: float = 5) -> Load:
    """For a request that is accepted, but whose answer would take the model hours."""

    def load(server: Server) -> str:
        with ExitStack() as links:
            sockets = [links.enter_context(closing(server.connect(post))).sock for _ in range(count)]
            time.sleep(seconds)
            return "running" if len(select.select(sockets, [], [], 0)[0]) < count else "ended"

    return load


def stalled(opening: Callable[[Server], bytes], count: int, seconds: int) -> Load:
    """Connections that send so much and then neither write nor read. The server must close them in time."""

    def load(server: Server) -> str:
        def still_open() -> int:
            return sum(link.raddr.port in ports for link in server.process.net_connections() if link.raddr)

        with ExitStack() as links:
            sockets = [links.enter_context(closing(server.connect())).sock for _ in range(count)]
            ports = {client.getsockname()[1] for client in sockets}
            for client in sockets if (data := opening(server)) else ():
                client.sendall(data)
            deadline = time.monotonic() + seconds + 15
            while time.sleep(1) or (still_open() and time.monotonic() < deadline):
                pass
            return "left open" if still_open() else "closed"

    return load


def request_head(size: int) -> bytes:
    return b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % size


def unread_stream(server: Server) -> bytes:
    body = server.stream(30_000, n=128, logprobs=20).body
    return request_head(len(body)) + body


def tiny_chunks(server: Server) -> str:
    body = completion(user="a" * 100_000).body
    with closing(server.connect()) as link:
        link.sock.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n")
        link.sock.sendall(b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
        return link.sock.recv(12)[-3:].decode()


_BODY, _TEXT, _VALUES = limits.MAX_BODY_BYTES - 1000, limits.MAX_PROMPT_CHARACTERS, limits.MAX_VALUES - 100
_KEYS = limits.MAX_KEYS - 100
_TURN, _CALL = {"role": "user", "content": "a"}, {"type": "function_call", "name": "f", "arguments": "{}"}
_SCORED = {"echo": True, "logprobs": 20}

AT_LIMITS = [
    Case("a body of 17 MiB", lambda: completion("a" * 17 * 2**20), "413"),
    Case("a prompt of 16 MB", lambda: completion(prose(15 * 2**20)), "400"),
    Case("a prompt of 16 MB of spaces", lambda: completion(" " * _BODY), "400"),
    Case(
        "40 prompts of 16 MB at once", lambda: together(completion("a" * _BODY), 40, {400, 429}), "answered"
    ),
    Case("the most characters, past the context", lambda: completion(prose(_TEXT)), "400"),
    Case("the most characters, in few tokens", lambda: abandoned(completion(" " * _TEXT), 4), "running"),
    Case(
        "the most text, its last prompt too long",
        lambda: completion([prose(2**13)] * 380 + [prose(_TEXT)]),
        "400",
    ),
    Case("a prompt of 5 million empty lists", lambda: completion([[]] * 5_000_000), "400"),
    Case("the most lists", lambda: completion([[]] * (limits.MAX_CONTAINERS - 10)), "400"),
    Case("the most values, as token ids", lambda: completion([1000] * _VALUES), "400"),
    Case("the most values, as texts", lambda: completion(["ab"] * _VALUES), "400"),
    Case("the most keys", lambda: completion(**{f"k{at}": 1 for at in range(_KEYS)}), "400"),
    Case("the most keys, in `logit_bias`", lambda: completion(logit_bias=bias(_KEYS)), "400"),
    Case("a million brackets", lambda: Post("completions", b'{"prompt":' + b"[" * 10**6), "400"),
    Case("a body in chunks of one byte", lambda: tiny_chunks, "200"),
    Case("560,000 empty messages", lambda: chat("", 560_000), "400"),
    Case("the most messages, past the context", lambda: chat(prose(230), limits.MAX_MESSAGES), "400"),
    Case("the most messages", lambda: abandoned(chat("", limits.MAX_MESSAGES)), "running"),
    Case("a full context, 128 times", lambda: completion([5] * (CONTEXT - 4), n=128), "400"),
    Case(
        "the most tokens",
        lambda: abandoned(completion(list(range(32_000)), n=128, repetition_penalty=1.1), 8),
        "running",
    ),
    Case("300 full contexts at once", lambda: abandoned(completion([1000] * (CONTEXT - 4)), 300), "running"),
    Case("2,040 choices", lambda: completion(["a"] * 17, n=120), "200"),
    Case("5,000 times U+FFFD, scored", lambda: completion("\ufffd" * 5000, echo=True, logprobs=1), "200"),
    Case("the most log-probabilities", lambda: completion([1000] * 770, n=128, **_SCORED), "200"),
    Case("too many log-probabilities", lambda: completion([1000] * 800, n=128, **_SCORED), "400"),
    Case("`logit_bias` for the vocabulary", lambda: completion(logit_bias=bias(VOCABULARY), n=64), "200"),
    Case("the same, for 2,040 prompts", lambda: completion(["a"] * 2040, logit_bias=bias(VOCABULARY)), "400"),
    *(
        Case(f"a schema: {name}", partial(held_to, schema), "400")
        for name, schema in heavy_schemas.TOO_COSTLY.items()
    ),
    Case("a schema: 1,000 references in a chain", lambda: held_to(heavy_schemas.chain(1000)), "200"),
    Case("the same, as a forced tool", lambda: forced(heavy_schemas.chain(1000)), "400"),
    Case("a schema: the most optional properties", lambda: held_to(heavy_schemas.optional(1000), n=8), "200"),
    Case("a schema: a slow mask", lambda: held_to(heavy_schemas.SLOW_MASK, n=8), "400"),
    Case("a schema: the bounds of int64", lambda: held_to(heavy_schemas.INT64), "200"),
    Case("a schema: 128 strict tools", lambda: chat(tools=strict_tools(128)), "200"),
    Case("the most items of a response", lambda: response([_TURN] * (limits.MAX_CONTAINERS - 10)), "400"),
    Case("the most calls in one turn of a response", lambda: response([_TURN, *[_CALL] * 45_000]), "400"),
    Case("the most blocks of a message", lambda: message([{"type": "text", "text": "a"}] * 99_000), "400"),
    Case(
        "the most characters to count as a message",
        lambda: message(prose(_TEXT - 99), "/count_tokens"),
        "200",
    ),
    Case("the most characters to tokenize", lambda: Post.of("/tokenize", prompt=prose(_TEXT)), "200"),
    Case("the most tokens to detokenize", lambda: Post.of("/detokenize", tokens=[1000] * CONTEXT), "200"),
    Case("1,100 silent connections", lambda: stalled(lambda _: b"", 1100, HEADER_SECONDS), "closed"),
    Case(
        "200 bodies that stop", lambda: stalled(lambda _: request_head(9) + b"{", 200, BODY_SECONDS), "closed"
    ),
    Case("a stream that is not read", lambda: stalled(unread_stream, 1, WRITE_SECONDS), "closed"),
    Case("2,040 texts to embed", lambda: embedding(["a few words"] * 2040), "200", "encoder"),
    Case("16 MB of texts to embed", lambda: embedding([prose(7000)] * 2040), "400", "encoder"),
    Case("a PNG of 4000 x 2", lambda: image(4000, 2), "200", "vision"),
    Case("a PNG of 400 million pixels", lambda: image(20_000, 20_000), "400", "vision"),
    Case(
        "3 PNGs of the most pixels at once",
        lambda: together(image(10_000, 10_000), 3, {200}),
        "answered",
        "vision",
    ),
    Case("an hour of FLAC, in no language", lambda: sound(3600, "xx"), "400", "speech"),
    Case("a sound of 2 hours", lambda: sound(7200), "200", "speech", 500 * 10**6),
    Case(
        "16 MiB of what nearly ends a form", lambda: form(b"\r\n--cut-her" * (2**24 // 11)), "400", "speech"
    ),
    Case("a sound of 129 MiB", lambda: form(bytes(129 * 2**20)), "413", "speech"),
]

# What makes a request of a size, the usual size, and the model.
GROWING: dict[str, tuple[Callable[[int], Post], int, str]] = {
    "characters of a prompt": (lambda size: completion(prose(size)), 500, "decoder"),
    "messages": (lambda size: chat("Hello there", size), 20, "decoder"),
    "new tokens": (lambda size: completion(max_tokens=size), 100, "decoder"),
    "choices": (lambda size: completion(n=size, max_tokens=16), 12, "decoder"),
    "choices with `echo`": (lambda size: completion(prose(500), n=size, **_SCORED), 12, "decoder"),
    "U+FFFD with `echo`": (lambda size: completion("\ufffd" * size, echo=True, logprobs=1), 200, "decoder"),
    "entries of `logit_bias`": (
        lambda size: completion(logit_bias=bias(size), max_tokens=50),
        300,
        "decoder",
    ),
    "optional properties": (lambda size: held_to(heavy_schemas.optional(size)), 30, "decoder"),
    "texts to embed": (lambda size: embedding(["a few words"] * size), 100, "encoder"),
    "images": (lambda size: image(640, 480, size), 2, "vision"),
    "seconds of sound": (sound, 120, "speech"),
}
