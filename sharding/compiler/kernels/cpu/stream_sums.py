"""The inner loops of a product of few rows: dot products along a weight's rows as they are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from sharding.compiler.kernels.cpu.activations import Activations, FoldedActivations
from sharding.compiler.kernels.cpu.packing import PackedWeight
from sharding.compiler.kernels.cpu.vectors import computed_here, folded
from sharding.compiler.kernels.formula import spread
from sharding.compiler.mlir import Register, Size

Lead = Callable[[Register], Register]  # the byte that a block prefetches, counted from its row's first
Row = tuple[Activations, Register]
Sources = Sequence[tuple[Activations | FoldedActivations, Register]]
Steps = Callable[[int], list[Register]]  # one step of the weight, for each output


@dataclass(frozen=True)
class StreamSums:
    """Its sums go by row and then by output."""

    words: PackedWeight
    rows: Sequence[Row]
    outputs: Sequence[Register]
    lead: Lead

    def added(self, begin: Size, end: Size, sums: list[Register]) -> list[Register]:
        """With the products of these blocks."""
        packing, code = self.words.packing, self.outputs[0].code
        if len(self.rows) == 1:
            return code.loop(begin, end, 1, self._add_to_one_row, sums)
        if packing.fold > 1:
            return code.loop(begin, end, packing.fold, self._add_fold, sums)
        return code.loop(begin, end, 1, self._add_integers if packing.group else self._add_floats, sums)

    def _words(self, output: Register, block: Register) -> Register:
        packing, start = self.words.packing, self.words.packing.start_of(block)
        self.words.prefetch(output, block.like(0), self.lead(block))
        words = self.words.at(output, start, packing.lanes)
        if packing.inputs % packing.block and not self.words.weight.quantization:  # 0 times infinity is NaN
            lanes = block.code.constant(range(packing.lanes), words.type)
            words = words.where(
                lanes.compare("sge", packing.repeated_words(block).cast("index_cast", "i32")), 0
            )
        return words

    def _add_to_one_row(self, block: Register, sums: list[Register]) -> list[Register]:
        return [self._add_to_one(it, block, total) for it, total in zip(self.outputs, sums, strict=True)]

    def _add_to_one(self, output: Register, block: Register, total: Register) -> Register:
        packing, ((x, row),) = self.words.packing, self.rows
        steps = self.words.steps(self._words(output, block))

        def add_plane(total: Register, plane: int) -> Register:
            for number, step in enumerate(steps):
                total = packing.dot.add(total, x.vector(row, block, plane, number), step)
            return total

        if not packing.group:
            return add_plane(total, 0)
        scale, zero = self.words.scale_and_zero(output, packing.start_of(block), packing.lanes)
        whole = x.negated_sums(row, block) * zero
        if packing.dot.planes == 2:
            whole += add_plane(whole.like(0), 0) << 8
        whole = add_plane(whole, packing.dot.planes - 1)
        return whole.cast("sitofp", "f32").times_plus(scale * x.scale(row, block), total)

    def _add_floats(self, block: Register, sums: list[Register]) -> list[Register]:
        words = [self._words(it, block) for it in self.outputs]
        return self._dots(self.rows, block, lambda at: [self.words.steps(it)[at] for it in words], sums)

    def _add_integers(self, block: Register, sums: list[Register]) -> list[Register]:
        """The zero points go into the weight, where they cost less than in each row's sums of one block."""
        weight, packing = self.words, self.words.packing
        words = [self._words(it, block) for it in self.outputs]
        scales, zeros = zip(
            *(weight.scale_and_zero(it, packing.start_of(block), packing.lanes) for it in self.outputs),
            strict=True,
        )

        def steps(number: int) -> list[Register]:
            return list(map(weight.centred, (weight.steps(it)[number] for it in words), zeros))

        wholes = self._dots(self.rows, block, steps, [words[0].like(0)] * len(sums))
        return self._scaled(self.rows, block, wholes, scales, sums)

    def _add_fold(self, block: Register, sums: list[Register]) -> list[Register]:
        """Folding puts four words of one group into the same lane, so a quarter as many sums are scaled."""
        weight, packing = self.words, self.words.packing
        rows = [(FoldedActivations(x), row) for x, row in self.rows]
        words = [folded([self._words(it, block + at) for at in range(packing.fold)]) for it in self.outputs]
        scales, zeros = zip(*(weight.folded_scale_and_zero(it, block) for it in self.outputs), strict=True)

        def steps(number: int) -> list[Register]:
            return [weight.steps(it[number // packing.steps])[number % packing.steps] for it in words]

        starts = [x.negated_sums(row, block) * zero for x, row in rows for zero in zeros]
        return self._scaled(rows, block, self._dots(rows, block, steps, starts), scales, sums)

    def _dots(self, rows: Sources, block: Register, steps: Steps, starts: list[Register]) -> list[Register]:
        """All rows take a step together, so that no dot waits for the last, and x needs one register."""
        packing, planes = self.words.packing, self.words.packing.dot.planes
        sums = starts if planes == 1 else [it.like(0) for it in starts]
        for plane, number in product(range(planes), range(packing.fold * packing.steps)):
            if plane and not number:
                sums = [start + (high << 8) for start, high in zip(starts, sums, strict=True)]
            own, running = steps(number), iter(sums)
            factors = (x.vector(row, block, plane, number) for x, row in rows)
            sums = [
                computed_here(packing.unit, packing.dot.add(next(running), factor, it))
                for factor in factors
                for it in own
            ]
        return sums

    def _scaled(
        self,
        rows: Sources,
        block: Register,
        wholes: list[Register],
        scales: Sequence[Register],
        sums: list[Register],
    ) -> list[Register]:
        factors = (
            spread(scale, wholes[0].lanes) * x.scale(row, block) for x, row in rows for scale in scales
        )
        return [
            computed_here(self.words.packing.unit, whole.cast("sitofp", "f32").times_plus(factor, total))
            for whole, factor, total in zip(wholes, factors, sums, strict=True)
        ]
