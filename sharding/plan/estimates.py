"""How fast a decoder's plan can be, from the bytes that it reads and moves, and its arithmetic."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sharding.config.types import STATE_BYTES
from sharding.hardware import Hardware, hardware_of
from sharding.ir.estimate import Estimate
from sharding.ir.paging import PAGE_SIZE, chunk_tokens, estimated_load
from sharding.plan.activations import local_shape
from sharding.plan.traffic import Traffic, estimate_traffic
from sharding.plan.types import Plan, Stage
from sharding.theta.layout import Array
from sharding.theta.placement import Split

# What a collective or a hand-over costs however small it is, within a host and between hosts.
_LINK_SECONDS, _NETWORK_SECONDS = 5e-6, 30e-6
_CPU_EFFICIENCY = (
    0.8  # of BLAS's rate: the kernels also unpack the weights, and norms and activations take time
)

_BOUNDS = ("bandwidth", "compute", "link")  # a time is an array with the seconds that each of these bounds


@dataclass(frozen=True)
class _Work:
    """What one rank holds and does."""

    dense_bytes: int
    head_bytes: int
    expert_bytes: int
    experts: int  # of a layer, over all ranks
    flops_per_token: float
    flops_per_row: float  # the head sees only each row's last token
    caches: Counter[int]  # the bytes of a token, by the most tokens that their layers read
    attention_flops: Counter[int]  # for a query and a key, likewise
    row_bytes: int  # of recurrent state
    flops_per_source: float  # for each position of an encoder-decoder's source


def _work(plan: Plan, stage: Stage, rank: int) -> _Work:
    outline, totals, experts = plan.outline, Counter[str](), 1
    for name, placed in stage.weights.items():
        weight, flops = placed.weight, 2 * math.prod(local_shape(placed, rank))
        if weight.layer is None and name != outline.head:
            continue  # of an embedding, a token reads one row
        if outline.is_encoders(weight):
            totals["source"] += flops
            continue
        size = weight.tensor.nbytes * flops // (2 * math.prod(weight.tensor.shape) or 1)
        experts = weight.tensor.shape[0] if weight.stacked else experts
        totals["experts" if weight.stacked else "head" if name == outline.head else "dense"] += size
        totals["row" if name == outline.head else "token"] += (
            flops * outline.chosen_experts // experts if weight.stacked else flops
        )
    caches, attention, (*_, decoder) = Counter[int](), Counter[int](), outline.parts.values()
    for state in (it for it in outline.states if it.name in stage.states and it.layers[-1] in decoder):
        elements, placement = math.prod(state.shape), stage.states[state.name]
        if isinstance(placement, Split):
            elements = elements // state.shape[placement.dim - 1] * placement.size(rank)
        size, uses = (
            STATE_BYTES[state.dtype or plan.config.dtype],
            sum(it in stage.layers for it in state.layers),
        )
        if state.kind == "per_row":
            totals["slots"] += elements * size
            totals["token"] += 4 * elements
        else:
            seen, heads = state.window or state.budget, outline.sizes.get("heads", 1) / len(stage.devices)
            caches[seen] += uses * elements * size // PAGE_SIZE
            each = state.index_flops or 4 * heads * state.shape[-1] * state.shape[-2] / PAGE_SIZE
            attention[seen] += int(uses * each)
    return _Work(
        totals["dense"],
        totals["head"],
        totals["experts"],
        experts,
        totals["token"],
        totals["row"],
        caches,
        attention,
        totals["slots"],
        totals["source"],
    )


class _StageClock:
    def __init__(self, plan: Plan, stage: Stage, traffic: Traffic, hardware: Hardware) -> None:
        assert hardware.bandwidth
        assert hardware.compute
        is_cpu = stage.target.kind == "cpu"
        self._bandwidth, self._compute = (
            hardware.bandwidth,
            hardware.compute * (_CPU_EFFICIENCY if is_cpu else 1),
        )
        # A core hides only a part of its reading behind its arithmetic.
        self._both: Callable[[float, float], float] = math.hypot if is_cpu else max
        self._chosen, self._traffic, self._width = plan.outline.chosen_experts, traffic, len(stage.devices)
        slowest = max(stage.devices, key=lambda device: device.total_bytes)
        self._work = _work(plan, stage, slowest.rank)

        def between(*stages: Stage) -> tuple[float, float]:
            hosts = (
                {it.id // hardware.per_host for own in stages for it in own.devices}
                if hardware.per_host
                else ()
            )
            if len(hosts) > 1 and hardware.network:
                return _NETWORK_SECONDS, hardware.network
            return _LINK_SECONDS, hardware.link or self._bandwidth

        self._inner, self._onward = between(stage), between(*plan.stages[stage.index :][:2])

    def encode(self, positions: int) -> Array:
        return np.array([0, positions * self._work.flops_per_source / self._compute, 0])

    def call(self, rows: int, length: int, start: int) -> Array:
        work, tokens, seconds = self._work, rows * length, np.zeros(len(_BOUNDS))

        def add(nbytes: float, flops: float) -> None:
            times = [nbytes / self._bandwidth, flops / self._compute]
            seconds[times.index(max(times))] += self._both(*times)

        touched = 1 - (1 - self._chosen / work.experts) ** tokens if work.expert_bytes else 0
        add(work.dense_bytes + work.expert_bytes * touched, work.flops_per_token * tokens)
        add(work.head_bytes, work.flops_per_row * rows)
        for window, size in work.caches.items():
            keys = min(start + (length + 1) / 2, window or math.inf)
            add(rows * keys * size, tokens * keys * work.attention_flops[window])
        add(2 * rows * work.row_bytes, 0)
        traffic, (latency, rate) = self._traffic, self._inner
        sent = traffic.collective_bytes * tokens * 2 * (self._width - 1) / self._width**2  # as in a ring
        seconds[-1] += traffic.collectives * latency + sent / rate
        if traffic.onward_bytes:
            seconds[-1] += self._onward[0] + traffic.onward_bytes * tokens / self._onward[1]
        return seconds


def estimate_speed(plan: Plan) -> Estimate | None:
    """None unless it is a decoder, and every stage's bandwidth and compute are known."""
    config, limits = plan.config, plan.limits
    figures = [hardware_of(stage.target, config.dtype, config.hardware) for stage in plan.stages]
    if plan.outline.kind != "decoder" or not all(it.bandwidth and it.compute for it in figures):
        return None
    traffic = estimate_traffic(plan) or [Traffic(0, 0, 0)] * len(figures)
    clocks = [_StageClock(plan, *own) for own in zip(plan.stages, traffic, figures, strict=True)]
    prompt, rows = estimated_load(limits["context"], limits["batch"], plan.cache_tokens)

    def through(*call: int) -> tuple[Array, Array]:
        """Of all stages, and of the slowest."""
        each = [clock.call(*call) for clock in clocks]
        return np.sum(each, 0), max(each, key=sum)

    # The engine cuts a prompt into chunks that follow one another through the stages.
    chunk = min(prompt, chunk_tokens(prompt, len(clocks), plan.step_limits["step"]))
    first, slowest = through(1, chunk, (prompt - chunk) // 2)
    first += slowest * (prompt / chunk - 1)
    if (encoder := plan.outline.encoder) and encoder.leaves_state:
        first = through(1, 1, 0)[0] + sum(clock.encode(encoder.positions or prompt) for clock in clocks)
    one, _ = through(1, 1, prompt)
    # And a batch into a group of rows for each stage.
    group = math.ceil(rows / len(clocks))
    all_stages, slowest = through(group, 1, prompt)
    turn = max(all_stages.sum(), slowest.sum() * math.ceil(rows / group))
    first_bound, one_bound, batch_bound = (_BOUNDS[it.argmax()] for it in (first, one, slowest))
    speeds = float(first.sum()), float(1 / one.sum()), float(rows / turn)
    return Estimate(*speeds, first_bound, one_bound, batch_bound, prompt, rows)
