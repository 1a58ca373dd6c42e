"""What `shardc serve` does: load the model, listen, and end in order."""

import ipaddress
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import uvicorn

from sharding.errors import InputError
from sharding.ir.paging import PoolSizes
from sharding.runtime.distributed.stopping import Stopping
from sharding.runtime.hosting import Host, Setup, host_job
from sharding.runtime.inputs.text_encoder import TextEncoder
from sharding.runtime.server.app import Api, Decoder, Policy
from sharding.runtime.server.completions import Completions
from sharding.runtime.server.embeddings import Embeddings, check_embeds
from sharding.runtime.server.transcriptions import Transcriptions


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
            stopping.has_work = True
            listener.listen()
            announce(f"http://{f'[{name}]' if ':' in name else name}:{port}/v1")
            _Server(api, stopping).run([listener])
            if api.failure:
                raise api.failure

    host_job(setup, job, stopping)
    return stopping.signal


@contextmanager
def _bound(address: Address) -> Iterator[socket.socket]:
    """Before the slow work of loading, so that a port in use is known at once."""
    listener = None
    try:
        *kind, _, where = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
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
    """It stops listening, and then waits for the requests that it has taken."""

    def __init__(self, api: Api, stopping: Stopping) -> None:
        super().__init__(
            uvicorn.Config(api.app(), log_level="warning", access_log=False, lifespan="off", ws="none")
        )
        self._api, self._stopping = api, stopping

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self._stopping.signal or self._api.failure)
