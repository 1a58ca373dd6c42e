"""What `shardc serve` does: listen, load the model, and end in order."""

import asyncio
import gc
import ipaddress
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions

import uvicorn

from sharding.bundle.weights import weights_identity
from sharding.errors import InputError, ShardcError
from sharding.ir.paging import PoolSizes
from sharding.runtime.distributed.stopping import Stopping
from sharding.runtime.distributed.world import LEADER, current_world
from sharding.runtime.hosting import Host, Setup, host_job
from sharding.runtime.inputs.text_encoder import TextEncoder
from sharding.runtime.server import schema_trial
from sharding.runtime.server.app import Api, Policy, shutting_down
from sharding.runtime.server.completions import Completions
from sharding.runtime.server.connections import ACCEPTED_AT_ONCE, Connection, set_options
from sharding.runtime.server.encoders import EMBEDDINGS, Encoder, served_output
from sharding.runtime.server.handlers import Decoder, Model
from sharding.runtime.server.logs import finish_log, log
from sharding.runtime.server.rerank import Reranker
from sharding.runtime.server.transcriptions import Transcriptions

FAREWELL_SECONDS = 2  # for clients to take their last bytes
UNLOAD_SECONDS = 2  # for the work under way to end
_BACKLOG = 2048
_SWITCH_SECONDS = 0.0005


@dataclass(frozen=True)
class Address:
    host: str
    port: int


class Listening:
    """A server on a thread of its own. It answers 503 until `serve` has loaded the model."""

    def __init__(self, listener: socket.socket, policy: Policy, stopping: Stopping) -> None:
        self._listener, self._stopping, self._began = listener, stopping, time.perf_counter()
        self._api = Api(None, policy)
        self._server = _Server(self._api, stopping)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], name="http", daemon=True)
        name, port = listener.getsockname()[:2]
        self._url = f"http://{f'[{name}]' if ':' in name else name}:{port}/v1"
        listener.listen(_BACKLOG)
        self._thread.start()
        installed = next(it for name in ("shardc-runtime", "shardc") for it in distributions(name=name))
        log("listening", url=self._url, version=installed.version, pid=os.getpid())
        if not policy.api_key and not ipaddress.ip_address(name).is_loopback:
            warn(f"anyone who can reach {name} may use the model; --api-key restricts it")

    def serve(self, host: Host, cache_tokens: int | None) -> None:
        """Until a signal comes, or the model fails."""
        api, stopping = self._api, self._stopping
        with _loaded(host, api.policy, cache_tokens) as (model, context):
            _share_interpreter()
            api.open(model, context, weights := weights_identity(host.files.bundle, host.files.theta))
            stopping.has_work, stopping.on_failure = True, self._server.fail
            about = {"model": api.policy.name, "weights": weights, "context": context}
            log("loaded", **about, seconds=round(time.perf_counter() - self._began, 1))
            log("serving", f"serving `{api.policy.name}` at {self._url}", url=self._url)
            self._thread.join()
            log("stopped", signal=stopping.signal, failed=True if api.failure else None)
            if api.failure:
                raise api.failure
            if stopping.signal:
                _exit_after(UNLOAD_SECONDS, 128 + stopping.signal)

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(FAREWELL_SECONDS)


def warn(message: str) -> None:
    log("warning", message, logging.WARNING)


def serve(
    prepare: Callable[[], Setup], address: Address, policy: Policy, cache_tokens: int | None
) -> int | None:
    """Answer requests until a signal comes, and give its number. It listens before it calls `prepare`."""
    stopping, world = Stopping(), current_world()
    with ExitStack() as stack:
        listening = None
        if world is None or world.process == LEADER:
            listener = stack.enter_context(_bound(address))
            listening = stack.enter_context(closing(Listening(listener, policy, stopping)))
        setup = prepare()
        if setup.bundle.manifest.model.kind != "decoder":
            served_output(setup.bundle.manifest)
        host_job(setup, lambda host: listening.serve(host, cache_tokens) if listening else None, stopping)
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
def _loaded(host: Host, policy: Policy, cache_tokens: int | None) -> Iterator[tuple[Model, int]]:
    """With its context."""
    if host.manifest.model.kind == "decoder":
        processor = host.processor(cache_tokens)
        processor.chat_template = policy.chat_template
        completions = None if processor.takes == "audio" else Completions(processor, policy.fits_max_tokens)
        if completions:
            completions.warm_up()
        with host.service(processor.capacity) as service:
            model = Decoder(completions, service) if completions else Transcriptions(processor, service)
            yield model, processor.capacity.longest
    else:
        texts = TextEncoder(host.files)
        with host.launch(PoolSizes()) as pipeline:
            encoder = Encoder(host.manifest, texts, pipeline, host.warn)
            context = host.manifest.limits["context"]
            yield encoder if encoder.output == EMBEDDINGS else Reranker(host.files, encoder), context


class _Server(uvicorn.Server):
    """uvicorn's server, which after a signal or a failure ends in bounded time, and answers every request."""

    def __init__(self, api: Api, stopping: Stopping) -> None:
        config = uvicorn.Config(
            api.app(),
            http=partial(Connection, api.max_connections, {}),  # type: ignore[arg-type]
            loop="asyncio",
            backlog=ACCEPTED_AT_ONCE,
            log_config=None,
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
        finish_log()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio takes one number for the kernel's queue and for its batch
            listener.listen(_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self._stopping.signal or self._cause())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """It listens until the open requests have ended, so that a health check sees it drain."""
        api, clock = self._api, asyncio.get_running_loop().time
        api.is_draining, deadline = True, clock() + api.policy.shutdown_seconds
        if self._stopping.signal:
            log("draining", signal=self._stopping.signal)
        while not (api.is_idle or self._cause() or clock() >= deadline):
            await asyncio.sleep(0.05)
        api.interrupt_all(self._cause() or shutting_down())
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining
        self._has_ended.set()

    def _cause(self) -> Exception | None:
        return self._failure or self._api.failure
