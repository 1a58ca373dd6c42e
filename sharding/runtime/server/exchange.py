"""One HTTP request and its response, which may be interrupted at any point."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sharding.runtime.server.accounts import Account
from sharding.runtime.server.admission import SMALL_BYTES, Lease
from sharding.runtime.server.failures import Refusal

BODY_SECONDS = 60
_WRITTEN_BYTES = 2**16  # at a time
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"


def _error_and_done(refusal: Refusal) -> bytes:
    return b"data: %b\n\n%b" % (msgspec.json.encode(refusal.document()), _DONE)


class Exchange:
    """The server's end of one request. It reads the body, and writes a whole answer or a stream of events."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, lease: Lease) -> None:
        self.request, self.lease = Request(scope, receive), lease
        self.account: Account = scope.get("account") or Account("")
        self._send = send
        self._last_events: Callable[[Refusal], bytes] = _error_and_done
        self._handling: asyncio.Future[None] | None = None  # while it can be interrupted
        self._watching: asyncio.Task[None] | None = None
        self._interruption: Exception | None = None
        self._is_streaming = self._is_writing = False

    async def handle(self, handler: Callable[["Exchange"], Awaitable[None]]) -> None:
        """Raises the handler's error, or the one that it was interrupted with."""
        self._handling = asyncio.ensure_future(handler(self))
        try:
            await self._handling
        except asyncio.CancelledError:
            if self._interruption is None:
                raise
            raise self._interruption from None
        finally:
            self._handling = None
            self.lease.release()
            self.stop_watching()

    def interrupt(self, error: Exception) -> None:
        """Cancel the handler. An event that is being written is finished first."""
        if self._handling and not self._interruption:
            self._interruption = error
            if not self._is_writing:
                self._handling.cancel()

    def limited(self, most: int, turn: asyncio.Lock) -> Request:
        """The request, with a body that is refused if it is too large or too slow.

        Large bodies take a `turn` for each part, so a round of the event loop is short however many arrive.
        """
        too_large = f"the body is past the limit of {most} bytes"
        if int(self.request.headers.get("content-length", 0)) > most:
            raise Refusal(too_large, status=413)
        deadline, size = asyncio.get_running_loop().time() + BODY_SECONDS, 0

        async def receive() -> Message:
            nonlocal size
            try:
                async with asyncio.timeout_at(deadline):
                    message = await self.request.receive()
            except TimeoutError:
                raise Refusal(f"the body did not arrive within {BODY_SECONDS} s", status=408) from None
            size += len(part := message.get("body", b""))
            if size > most:
                raise Refusal(too_large, status=413)
            self.lease.reserve(len(part))
            if size > SMALL_BYTES:
                async with turn:
                    await asyncio.sleep(0)
            return message

        return Request(self.request.scope, receive)

    def admit(self) -> None:
        """Once the body is read, the request counts, and is interrupted if its client leaves."""

        async def until_gone() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            self.interrupt(ClientDisconnect())

        self.lease.admit(1)
        self._watching = asyncio.create_task(until_gone())

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def respond(self, response: Response) -> None:
        await self._finish(response.status_code, response.raw_headers, [bytes(response.body)])

    async def respond_with_json(self, parts: Sequence[bytes]) -> None:
        """The document comes in parts, since joining a large one would hold up the event loop."""
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
        await self._finish(200, headers, parts)

    async def begin_events(self, last_events: Callable[[Refusal], bytes] | None = None) -> None:
        """`last_events` end the stream after an error."""
        self._last_events = last_events or self._last_events
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        self._is_streaming = True

    async def send_event(self, parts: Sequence[bytes]) -> None:
        await self.send_events([b"data: ", *parts, b"\n\n"])

    async def send_events(self, parts: Sequence[bytes]) -> None:
        """These are framed already."""
        await self._write(parts)
        if self._interruption:
            raise self._interruption

    async def end_events(self, last: bytes = _DONE) -> None:
        await self._end([last])

    async def refuse(self, refusal: Refusal) -> None:
        self.account.status, self.account.error = refusal.status, refusal.code
        if self._is_streaming:  # the status has gone out
            await self._end([self._last_events(refusal)])
        else:
            await self.respond(refusal.response(self.request.scope["path"]))

    async def _finish(self, status: int, headers: list[tuple[bytes, bytes]], parts: Sequence[bytes]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._end(parts)

    async def _end(self, parts: Sequence[bytes]) -> None:
        self._handling = None
        await self._write(parts, is_last=True)

    async def _write(self, parts: Sequence[bytes], is_last: bool = False) -> None:
        """It waits while the client is not reading."""
        self._is_writing, unsent = True, b""
        for part in parts:
            for start in range(0, len(part), _WRITTEN_BYTES):
                if len(unsent) >= _WRITTEN_BYTES:
                    await self._write_now(unsent, False)
                    unsent = b""
                unsent += part[start : start + _WRITTEN_BYTES]
        await self._write_now(unsent, is_last)
        self._is_writing = False

    async def _write_now(self, data: bytes, is_last: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        if not is_last:
            await asyncio.sleep(0)  # else, during a backlog, the loop never sees the client leave
