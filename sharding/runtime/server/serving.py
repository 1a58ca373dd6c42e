"""What `shardc serve` does: load the model, listen, and end in order."""

import asyncio
import gc
import ipaddress
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import uvicorn

from sharding.errors import InputError, ShardcError
from sharding.ir.paging import PoolSizes
from sharding.runtime.distributed.stopping import Stopping
from sharding.runtime.hosting import Host, Setup, host_job
from sharding.runtime.inputs.text_encoder import TextEncoder
from sharding.runtime.server import schema_trial
from sharding.runtime.server.app import Api, Decoder, Policy
from sharding.runtime.server.completions import Completions
from sharding.runtime.server.connections import ACCEPTED_AT_ONCE, Connection, set_options
from sharding.runtime.server.embeddings import Embeddings, check_embeds
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.transcriptions import Transcriptions

FAREWELL_SECONDS = 2  # for clients to take their last bytes
UNLOAD_SECONDS = 2  # for the work under way to end
_BACKLOG = 2048
_SWITCH_SECONDS = 0.0005


@dataclass(frozen=True)
class Address:
    host: str
    port: int


def serve(
    setup: Setup, address: Address, policy: Policy, cache_tokens: int | None, announce: Callable[[str], None]
) -> int | None:
    """Answer requests until a signal comes, and give its number. `announce` gets the URL once it listens."""
    stopping = Stopping()
    if setup.bundle.manifest.model.kind != "decoder":
        check_embeds(setup.bundle.manifest)

    def job(host: Host) -> None:
        with _bound(address) as listener, _loaded(host, policy, cache_tokens) as api:
            name, port = listener.getsockname()[:2]
            if not policy.api_key and not ipaddress.ip_address(name).is_loopback:
                host.warn(f"anyone who can reach {name} may use the model; --api-key restricts it")
            _share_interpreter()
            server = _Server(api, stopping)
            stopping.has_work, stopping.on_failure = True, server.fail
            listener.listen(_BACKLOG)
            announce(f"http://{f'[{name}]' if ':' in name else name}:{port}/v1")
            server.run([listener])
            if api.failure:
                raise api.failure
            if stopping.signal:
                _exit_after(UNLOAD_SECONDS, 128 + stopping.signal)

    host_job(setup, job, stopping)
    return stopping.signal


def _share_interpreter() -> None:
    """Set the process up so that a thread that prepares a request holds up no other."""
    # The engine takes the interpreter's lock many times in a step, and each time waits this long for it.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # a collection stops all threads, and need not visit the libraries again
    threading.stack_size(4 * schema_trial.STACK_BYTES)  # a schema that passed its trial fits
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the client is told instead


def _exit_after(seconds: float, status: int) -> None:
    """A long step, or a long preparation, cannot be interrupted."""
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()


@contextmanager
def _bound(address: Address) -> Iterator[socket.socket]:
    """Before the slow work of loading, so that a port in use is known at once."""
    listener = None
    try:
        *kind, _, where = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        set_options(listener)
        listener.bind(where)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise InputError(
            f"cannot listen on {address.host}:{address.port}: {getattr(error, 'strerror', error)}",
            hint="choose another --host or --port",
        ) from None
    with listener:
        yield listener


@contextmanager
def _loaded(host: Host, policy: Policy, cache_tokens: int | None) -> Iterator[Api]:
    if host.manifest.model.kind == "decoder":
        processor = host.processor(cache_tokens)
        completions = None if processor.takes == "audio" else Completions(processor)
        if completions:
            completions.warm_up()
        with host.service(processor.capacity) as service:
            model = Decoder(completions, service) if completions else Transcriptions(processor, service)
            yield Api(model, policy, processor.capacity.longest)
    else:
        encoder = TextEncoder(host.files)
        with host.launch(PoolSizes()) as pipeline:
            yield Api(
                Embeddings(host.manifest, encoder, pipeline, host.warn),
                policy,
                host.manifest.limits["context"],
            )


class _Server(uvicorn.Server):
    """uvicorn's server, which after a signal or a failure ends in bounded time, and answers every request."""

    def __init__(self, api: Api, stopping: Stopping) -> None:
        config = uvicorn.Config(
            api.app(),
            http=partial(Connection, api.max_connections, {}),  # type: ignore[arg-type]
            loop="asyncio",
            backlog=ACCEPTED_AT_ONCE,
            log_level="error",  # its warnings are about clients, who could fill the log with them
            access_log=False,
            lifespan="off",
            ws="none",
        )
        super().__init__(config)
        self._api, self._stopping = api, stopping
        self._failure: Exception | None = None  # of another process
        self._has_ended = threading.Event()

    def fail(self, error: BaseException) -> None:
        """From another thread, before the process exits. It waits until the clients are told."""
        self._failure = ShardcError(str(error))
        self._has_ended.wait(FAREWELL_SECONDS)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio takes one number for the kernel's queue and for its batch
            listener.listen(_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self._stopping.signal or self._cause())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        clock = asyncio.get_running_loop().time
        draining = asyncio.create_task(super().shutdown(sockets))
        deadline = clock() + self._api.policy.shutdown_seconds
        while not (draining.done() or self._cause() or clock() >= deadline):
            await asyncio.wait([draining], timeout=0.1)
        stopped = Refusal("the server is shutting down; send the request again", status=503)
        self._api.interrupt_all(self._cause() or stopped)
        await asyncio.wait([draining], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining
        self._has_ended.set()

    def _cause(self) -> Exception | None:
        return self._failure or self._api.failure
