"""What shardc needs of a library that connects processes."""

from collections.abc import Sequence
from typing import NoReturn, Protocol

from sharding.errors import ShardcError
from sharding.runtime.device.native_calls import NativeCalls
from sharding.runtime.distributed.world import World
from sharding.theta.layout import Array


class Disconnected(ShardcError):
    """A peer went away. Its own failure, which the watch learns, is the one to report."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"lost the connection to another process: {reason}")


class Channel(Protocol):
    """Among some processes, which go by their numbers in the world. Arrays are flat, and written in place."""

    def all_gather(self, own: Array) -> Sequence[Array]:
        """Every member's bytes, in the order of the members."""

    def all_reduce(self, floats: Array) -> None: ...

    def reduce_to_first(self, floats: Array) -> None: ...

    def broadcast_from_first(self, floats: Array) -> None: ...

    def barrier(self) -> None: ...

    def send(self, peer: int, data: Array) -> None: ...

    def receive(self, peer: int, data: Array) -> None: ...


class Transport(Protocol):
    @property
    def world(self) -> World: ...

    def connect(self, members: Sequence[int], *, is_urgent: bool = True) -> Channel:
        """Every process calls it for every channel, in the same order. Only members may use the result."""

    def leave(self, status: int) -> NoReturn:
        """End this process at once, with threads still inside the library."""

    def native_calls(
        self, stage: Channel, host: Channel | None, firsts: Channel | None
    ) -> NativeCalls | None:
        """The collectives of a `StageGroup` as C calls, if the library has such."""
