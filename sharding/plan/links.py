"""Each device's figures and host, and what it costs to send from one to another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sharding.config.types import Config, StageSpec
from sharding.hardware import CARDS_PER_HOST, INFINIBAND, PCIE, Hardware, hardware_of, memory_of
from sharding.plan.types import Plan, Stage

# What the smallest exchange takes. One with expert devices passes through the host's own code.
_LINK_SECONDS, _THROUGH_HOST_SECONDS = 5e-6, 50e-6
_INFINIBAND_SECONDS, _ETHERNET_SECONDS = 30e-6, 200e-6


class Link(NamedTuple):
    latency: float  # seconds
    rate: float  # bytes a second

    def seconds(self, exchanges: float, nbytes: float) -> float:
        return exchanges * self.latency + nbytes / self.rate


def figures_of(config: Config, group: StageSpec, stage: StageSpec | None = None) -> Hardware:
    """Expert devices of another target than their `stage` share only its network."""
    given = config.hardware if stage is None else stage.hardware.over(config.hardware)
    if stage is not None and (group.target, group.target.product) != (stage.target, stage.target.product):
        given = replace(given, bandwidth=None, compute=None, link=None)
    return hardware_of(group.target, config.dtype, group.hardware.over(given), len(group.devices))


def group_figures(plan: Plan, group: Stage) -> Hardware:
    return figures_of(plan.config, group.spec, plan.stages[group.index].spec if group.holds_experts else None)


def network_link(figures: Hardware) -> Link:
    assert figures.network
    usual = _INFINIBAND_SECONDS if figures.network >= INFINIBAND / 2 else _ETHERNET_SECONDS
    return Link(figures.latency or usual, figures.network)


def hosts_of(plan: Plan) -> dict[int, int]:
    """By device, of all replicas. Unless `per_host` is given, only named cards fill a host."""
    per_host, hosts, cards = plan.config.hardware.per_host, {}, 0
    for device in plan.all_devices:
        cards += memory_of(plan.group_of(device).target) is not None
        hosts[device.id] = device.id // per_host if per_host else max(0, cards - 1) // CARDS_PER_HOST
    return hosts


class Links:
    """Those of a plan's first replica."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._hosts = plan, hosts_of(plan)
        self.spans_hosts = len({self._hosts[device.id] for device in plan.devices}) > 1

    def among(self, groups: Sequence[Stage]) -> Link:
        """The slowest that joins their devices."""
        figures = [group_figures(self._plan, it) for it in groups]
        if len({self._hosts[device.id] for group in groups for device in group.devices}) > 1:
            links = list(map(network_link, figures))
            return Link(max(it.latency for it in links), min(it.rate for it in links))
        rate = min(it.link or it.bandwidth or PCIE for it in figures)
        if len({it.target.kind for it in groups}) > 1:
            rate = groups[-1].spec.hardware.link or min(rate, PCIE)
        given = max((it.latency or 0 for it in figures), default=0) * (not self.spans_hosts)
        return Link(given or (_THROUGH_HOST_SECONDS if groups[-1].holds_experts else _LINK_SECONDS), rate)
