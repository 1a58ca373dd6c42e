import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from sharding.runtime.engine.generation import Delta
from sharding.runtime.server.reply import Reply


def test_the_loop_gets_a_turn_between_chunks_that_are_all_waiting():
    """Only then does it see a lost connection. Writes to one would fill the log with warnings."""
    generation, service, turns, seen = Mock(), Mock(), [], []
    body = SimpleNamespace(stream=True, stream_options=SimpleNamespace(include_usage=False))
    order = SimpleNamespace(body=body, choices={generation: Mock(of=lambda piece: {"text": piece.text})})
    pieces = [Delta(generation, "a", [], finish) for finish in (None, None, None, "length")]
    service.submit = lambda _generations, deliver, _streams: list(map(deliver, pieces))

    async def send(message):
        if b"choices" in message.get("body", b""):
            seen.append(len(turns))
            asyncio.get_running_loop().call_soon(turns.append, None)

    asyncio.run(Reply(order, "tiny", service, Mock())({}, asyncio.Queue().get, send))
    assert seen == [0, 1, 2, 3]
