"""How fast a decoder's plan can be, from the bytes that it reads and moves, and its arithmetic."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from sharding.config.types import STATE_BYTES
from sharding.hardware import Hardware
from sharding.ir.estimate import Estimate
from sharding.ir.paging import PAGE_SIZE, chunk_tokens, estimated_load, is_by_tokens
from sharding.plan.activations import local_shape
from sharding.plan.links import Links, group_figures
from sharding.plan.shared_head import table_of_shared_head
from sharding.plan.traffic import Traffic, estimate_traffic
from sharding.plan.types import Plan, Stage
from sharding.theta.layout import Array
from sharding.theta.placement import Split

# Of BLAS's rate: the kernels also unpack the weights, and norms and activations take time.
_CPU_EFFICIENCY = 0.8

_BOUNDS = ("bandwidth", "compute", "link")  # a time is an array with the seconds that each of these bounds


@dataclass(frozen=True)
class _Work:
    """What one rank holds and does."""

    dense_bytes: int
    head_bytes: int
    expert_bytes: int
    experts: int  # of a layer, over all ranks
    expert_flops: float  # for a token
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
        if weight.stacked:
            totals["routed"] += flops * outline.chosen_experts // experts
        else:
            totals["row" if name == outline.head else "token"] += flops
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
            shares = stage.spec.shares or (1,) * len(stage.devices)
            seen, share = state.window or state.budget, shares[rank] / sum(shares)
            heads = outline.sizes.get("heads", 1) * share  # or all heads, for that share of the keys
            caches[seen] += uses * elements * size // PAGE_SIZE
            indexing = state.index_flops * (share if is_by_tokens(placement) else 1)
            each = indexing or 4 * heads * state.shape[-1] * state.shape[-2] / PAGE_SIZE
            attention[seen] += int(uses * each)
    return _Work(
        totals["dense"],
        totals["head"],
        totals["experts"],
        experts,
        totals["routed"],
        totals["token"],
        totals["row"],
        caches,
        attention,
        totals["slots"],
        totals["source"],
    )


class _Rank:
    """The fullest of a group's devices, which the others wait for."""

    def __init__(self, plan: Plan, group: Stage, hardware: Hardware) -> None:
        assert hardware.bandwidth
        assert hardware.compute
        self._is_cpu, self._chosen = group.target.kind == "cpu", plan.outline.chosen_experts
        self._bandwidth = hardware.bandwidth
        self.compute = hardware.compute * (_CPU_EFFICIENCY if self._is_cpu else 1)
        self.work = _work(plan, group, max(group.devices, key=lambda device: device.total_bytes).rank)

    def _seconds(self, nbytes: float, flops: float) -> Array:
        times, seconds = [nbytes / self._bandwidth, flops / self.compute], np.zeros(len(_BOUNDS))
        # A core hides only a part of its reading behind its arithmetic.
        seconds[times.index(max(times))] = math.hypot(*times) if self._is_cpu else max(times)
        return seconds

    def head(self, rows: int) -> Array:
        return self._seconds(self.work.head_bytes, self.work.flops_per_row * rows)

    def call(self, rows: int, length: int, start: int) -> Array:
        work, tokens = self.work, rows * length
        touched = 1 - (1 - self._chosen / work.experts) ** tokens if work.expert_bytes else 0
        flops = (work.flops_per_token + work.expert_flops) * tokens
        seconds = self._seconds(work.dense_bytes + work.expert_bytes * touched, flops)
        seconds += self.head(rows)
        for window, size in work.caches.items():
            keys = min(start + (length + 1) / 2, window or math.inf)
            seconds += self._seconds(rows * keys * size, tokens * keys * work.attention_flops[window])
        return seconds + self._seconds(2 * rows * work.row_bytes, 0)


class _StageClock:
    """It takes a stage and its expert devices to work in turn, since only shared experts overlap."""

    def __init__(self, plan: Plan, stage: Stage, traffic: Traffic, links: Links) -> None:
        self._ranks = [_Rank(plan, group, group_figures(plan, group)) for group in stage.groups]
        self._traffic, self._width = traffic, len(stage.devices)
        self._inner, self._onward = links.among([stage]), links.among(plan.stages[stage.index :][:2])
        self._to_experts = links.among(stage.groups)

    def head(self, rows: int) -> Array:
        return self._ranks[0].head(rows)

    def encode(self, positions: int) -> Array:
        return np.array([0, positions * self._ranks[0].work.flops_per_source / self._ranks[0].compute, 0])

    def call(self, rows: int, length: int, start: int) -> Array:
        traffic, tokens = self._traffic, rows * length
        seconds: Array = np.sum([rank.call(rows, length, start) for rank in self._ranks], 0)
        sent = traffic.collective_bytes * tokens * 2 * (self._width - 1) / self._width**2  # as in a ring
        seconds[-1] += self._inner.seconds(traffic.collectives, sent)
        seconds[-1] += self._to_experts.seconds(2 * traffic.expert_trips, traffic.expert_bytes * tokens)
        if traffic.onward_bytes:
            seconds[-1] += self._onward.seconds(1, traffic.onward_bytes * tokens)
        return seconds


def estimate_speed(plan: Plan) -> Estimate | None:
    """None unless it is a decoder, and every device's bandwidth and compute are known."""
    config, limits = plan.config, plan.limits
    figures = [group_figures(plan, group) for group in plan.groups]
    if plan.outline.kind != "decoder" or not all(it.bandwidth and it.compute for it in figures):
        return None
    traffic, links = estimate_traffic(plan) or [Traffic(0, 0, 0)] * len(plan.stages), Links(plan)
    clocks = [_StageClock(plan, *own, links) for own in zip(plan.stages, traffic, strict=True)]
    prompt, rows = estimated_load(limits["context"], limits["batch"], plan.cache_tokens, config.prompt_tokens)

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
    each = [clock.call(group, 1, prompt) for clock in clocks]
    if rows > 1 and table_of_shared_head(plan):
        half = clocks[-1].head(group) / 2
        each[0], each[-1] = each[0] + half, each[-1] - half
    slowest = max(each, key=sum)
    turn = max(np.sum(each), slowest.sum() * math.ceil(rows / group))
    first_bound, one_bound, batch_bound = (_BOUNDS[it.argmax()] for it in (first, one, slowest))
    speeds = float(first.sum()), float(1 / one.sum()), float(config.replicas * rows / turn)
    return Estimate(*speeds, first_bound, one_bound, batch_bound, prompt, config.replicas * rows)
