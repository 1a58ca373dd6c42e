"""Finds a layout for so many devices with so much memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sharding.config.grammar import MAX_DEVICES
from sharding.config.memory import format_bytes, spell_memory
from sharding.config.types import Config
from sharding.errors import CheckError, InputError
from sharding.ir.outline import Outline
from sharding.ir.paging import PAGE_SIZE
from sharding.plan.budget import excess, fits, fullest
from sharding.plan.candidates import WIDEST_WITHOUT_HEADS
from sharding.plan.cuts import fewest_stages
from sharding.plan.layout import Ranks
from sharding.plan.planner import Planner
from sharding.plan.types import Plan
from sharding.plan.widths import check_width


def spell_layout(plan: Plan) -> str:
    """Pipeline x tensor, for a plan whose stages are equally wide."""
    return f"{len(plan.stages)} x {len(plan.stages[0].devices)}"


class Search:
    """The layouts of equally wide stages. Devices keep their order, and a stage's budget is its least."""

    def __init__(
        self, config: Config, outline: Outline, devices: int, tensor: int | None, memory: Sequence[int]
    ) -> None:
        if devices > MAX_DEVICES:
            raise InputError(f"{devices:,} devices are past the limit", hint=f"the limit is {MAX_DEVICES:,}")
        if len(memory) not in (0, 1, devices):
            raise InputError(
                f"--memory has {len(memory)} sizes for {devices} devices",
                hint="give one size for all of them, or one for each",
            )
        self._config, self._outline, self._tensor = config, outline, tensor
        self._heads = outline.sizes.get("heads", WIDEST_WITHOUT_HEADS)
        self._planner = Planner(config, outline)
        self._memory = list(memory) * (devices if len(memory) == 1 else 1)
        self._devices = devices
        self._check_possible()
        self.candidates = list(self._plans(self._planner, devices, self._memory))  # the narrowest first

    def choose(self) -> tuple[Plan, str]:
        """The narrowest layout that fits, and why it is the one."""
        plan = next(filter(fits, self.candidates), None)
        if plan is None:
            raise self._nothing_fits()
        if self._tensor:
            return plan, f"--tensor {self._tensor} asks for it"
        if len(self.candidates) == 1:
            return plan, "it is the only layout of this model on that many devices"
        if not self._memory:
            return plan, "narrow stages move the fewest bytes per token, and no --memory rules it out"
        return plan, "of the layouts that fit, its stages are the narrowest, so it moves least per token"

    def _widths(self, devices: int) -> list[int]:
        widest = min(devices, self._heads)
        widths = [self._tensor] if self._tensor else range(1, widest + 1)
        return [width for width in widths if not devices % width and devices // width <= self._outline.layers]

    def _plans(self, planner: Planner, devices: int, memory: Sequence[int]) -> Iterator[Plan]:
        for width in self._widths(devices):
            budgets = [min(memory[first : first + width], default=None) for first in range(0, devices, width)]
            yield planner.plan(planner.balanced_stages(Ranks((1,) * width), budgets))

    def _check_possible(self) -> None:
        if self._tensor:
            check_width(self._outline, self._tensor, False, None, None)
            if self._devices % self._tensor:
                raise InputError(
                    f"{self._devices} devices do not make whole stages of {self._tensor}",
                    hint="--devices must be a multiple of --tensor; leave --tensor out to see the choices",
                )
        if not self._widths(self._devices):
            fewer = next(count for count in range(self._devices, 0, -1) if self._widths(count))
            stages = f"stages of {self._tensor}" if self._tensor else "equal stages"
            raise InputError(
                f"{self._devices} devices make no {stages} for a model of {self._outline.layers} layers "
                f"and {self._heads} attention heads",
                hint=f"a stage needs a layer, and a device a head; the most that works below that is {fewer}",
            )

    def _nothing_fits(self) -> CheckError:
        nearest = min(self.candidates, key=lambda plan: max(map(excess, plan.devices)))
        worst = max(nearest.devices, key=excess)
        ways = [way for way in (self._more_memory(), self._more_devices(), self._less_context()) if way]
        return CheckError(
            f"no layout fits: in the nearest, {spell_layout(nearest)}, device {worst.id} is "
            f"{format_bytes(excess(worst))} over its budget of {format_bytes(worst.memory or 0)}",
            hint=f"it would fit with {', or '.join(ways)}",
        )

    def _more_memory(self) -> str:
        needed = min(fullest(plan).total_bytes for plan in self._plans(self._planner, self._devices, []))
        step = 1024 ** max(0, int(math.log(needed / 16, 1024)))  # round up by a sixteenth at most
        return f"--memory {spell_memory(-(-needed // step) * step)}"

    def _more_devices(self) -> str | None:
        budget, heads = max(self._memory), self._heads
        even = [width for width in range(1, heads + 1) if heads % width == 0]
        for width in [self._tensor] if self._tensor else even:
            stages = fewest_stages(self._planner.footprint(Ranks((1,) * width)).loads, budget)
            if stages and self._devices < stages * width <= MAX_DEVICES:
                return f"--devices {stages * width} --memory {spell_memory(budget)}"
        return None

    def _less_context(self) -> str | None:
        if not any(
            all(it.weight_bytes < (it.memory or 0) for it in plan.devices) for plan in self.candidates
        ):
            return None
        context = self.candidates[0].limits["context"]
        while self._outline.states and context >= PAGE_SIZE:
            limits = {"batch": 1, "context": context}
            planner = self._planner.with_config(replace(self._config, limits=limits))
            if any(map(fits, self._plans(planner, self._devices, self._memory))):
                return f"a smaller cache: `limits: {{batch: 1, context: {context}}}` in a config of your own"
            context //= 4
        return None
