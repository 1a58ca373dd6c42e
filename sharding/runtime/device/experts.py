"""Sends each expert device the tokens that chose one of its experts, and adds up the answers."""

from collections.abc import Callable, Mapping

import numpy as np

from sharding.bundle.manifest import Stage
from sharding.theta.layout import Array

ROWS = "rows"  # the argument and the result of an expert device's functions

Answer = Callable[[], Array]  # waits for it
Ask = Callable[[str, Array], Answer]  # starts a function of one device on some rows


def served_by(stage: Stage, rank: int) -> range:
    """The expert devices that one of the stage's ranks talks to. The ranks then add up what they hear."""
    return range(rank, len(stage.experts.devices) if stage.experts else 0, len(stage.devices))


class ExpertRouter:
    """Serves one rank's `comm.to_experts` and `comm.from_experts`. Between the two, both sides work."""

    def __init__(self, experts: Stage, devices: Mapping[int, Ask]) -> None:
        """`devices` go by their rank among the expert devices."""
        self._experts, self._devices = experts, devices
        self._asked: list[tuple[Array, Answer]] = []
        self._shape = (0, 0)

    def send(self, rows: Array) -> Array:
        """What it gives means nothing, and only orders the module's two calls."""
        route = self._experts.routes[int(rows[0, 0])]
        chosen, signature = rows[:, 1 : 1 + route.choices], self._experts.signature(route.function)
        assert signature
        self._asked, self._shape = [], (len(rows), int(signature.results[0].shape[1]))
        for rank, ask in self._devices.items():
            tokens = np.flatnonzero(((chosen >= route.edges[rank]) & (chosen < route.edges[rank + 1])).any(1))
            if tokens.size:
                self._asked.append((tokens, ask(route.function, rows[tokens])))
        return np.zeros(1, np.float32)

    def receive(self, _: Array) -> Array:
        total = np.zeros(self._shape, np.float32)
        for tokens, answer in self._asked:
            total[tokens] += answer()
        return total
