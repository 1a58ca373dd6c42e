"""Stages that keep tokens in pages, windows and slots as modules keep state, and check what those trust."""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np

from sharding.bundle.manifest import Model
from sharding.ir.batch import Choices
from sharding.ir.paging import PAGE_SIZE, POOLS
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.dropping import MARK, is_dropped
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.padded import chosen_on_host
from sharding.runtime.engine.request import Request
from sharding.runtime.engine.sampling import Sampler, Sampling
from sharding.runtime.engine.speculation.drafter import Drafter, Guess

VOCABULARY = 23
POISON = VOCABULARY - 1  # it makes NaN of the logits of all that see it
ROOMY = Capacity(batch=8, context=2048, pages=1024, vocabulary=VOCABULARY)
MODEL = Model("llama", "decoder", "float32", {}, (), ())


def logits_after(tokens, is_long=False):
    """Of a model that depends on every token and its position."""
    total = int(np.arange(1, len(tokens) + 1) @ (np.array(tokens) + 100 * is_long) + len(tokens))
    logits = np.sin((total % 1009 + 1) * np.arange(1, VOCABULARY + 1, dtype=np.float32) ** 1.5) * 3
    logits[POISON] = -50
    return logits * np.nan if POISON in np.array(tokens) % 100 else logits


def request(prompt, new=4, sampling=None, **options):
    return Request(prompt, new, Sampler(sampling or Sampling(), prompt), **options)


class Oracle(Drafter):
    """It guesses the likeliest token, but for a share of its guesses."""

    def __init__(self, right):
        self._right, self._random = right, np.random.default_rng(0)

    def guess(self, sequences):
        tokens = (int(logits_after(it.tokens).argmax()) for it in sequences)
        return [Guess((it + (self._random.random() >= self._right)) % POISON, 0.5) for it in tokens]

    def forget(self, sequence):
        pass


class FakeStages:
    def __init__(self, capacity=ROOMY, depth=1, **options):
        self.capacity, self.depth, self.steps, self.in_flight, self.encodings = capacity, depth, [], 0, []
        pages, slots, window_pages, _ = capacity.pools
        self.pages, self.window_pages = (
            np.zeros((pages, PAGE_SIZE), int),
            np.zeros((window_pages, PAGE_SIZE), int),
        )
        self.slots, self._droppable = [()] * slots, []
        self._writers = np.full_like(self.pages, -1)  # the number of the step that last wrote each place
        self.engine = Engine(self, MODEL, capacity, **options)

    def submit(self, function, inputs):
        future = Future()
        self._undo_dropped()
        if function == "encode":
            self.encodings.append(future)
            return future
        if function == "copy":
            pool, source, target = inputs["copy"]
            getattr(self, POOLS[pool])[target] = getattr(self, POOLS[pool])[source]
            if POOLS[pool] == "pages":
                self._writers[target] = self._writers[source]
            future.set_result({})
            return future
        self.in_flight += 1
        step, capacity = (
            SimpleNamespace(number=len(self.steps), in_flight=self.in_flight, **inputs),
            self.capacity,
        )
        self.steps.append(step)
        assert 0 <= step.page_table.min() <= step.page_table.max() < capacity.pages
        assert len(step.count) <= capacity.batch
        assert len(step.tokens) == step.count.sum() <= capacity.step
        assert len(step.wanted) <= capacity.outputs
        assert (step.start + step.count).max() <= capacity.context
        rows = [slice(first, first + count) for first, count in zip(step.offsets, step.count, strict=True)]
        for row, own in enumerate(rows):
            at, held = (
                step.positions[own],
                step.tokens[own] + 100 * (step.total[own] > (capacity.refill_at or 9999)),
            )
            assert list(at) == list(range(step.start[row], step.start[row] + step.count[row]))
            self.pages[step.page_table[row, at // PAGE_SIZE], at % PAGE_SIZE] = held
            self._writers[step.page_table[row, at // PAGE_SIZE], at % PAGE_SIZE] = step.number
            if capacity.window:
                self.window_pages[step.window_table[row, at // PAGE_SIZE], at % PAGE_SIZE] = held + 1000 * at
            if capacity.has_slots:
                self.slots[step.slots[row]] = (*(self.slots[step.slots[row]] if at[0] else ()), *held)
        seen = [self._seen(step, row) for row in range(len(rows))]
        wanted = zip(
            np.searchsorted(step.offsets, step.wanted, "right") - 1, step.positions[step.wanted], strict=True
        )
        logits = [logits_after(seen[row][: position + 1]) for row, position in wanted]
        self._droppable += [step] * (MARK in inputs)
        return SimpleNamespace(result=lambda: self.answer(logits, inputs))

    def _undo_dropped(self):
        """Such a step may have reached no stage, so nothing may count on what it was the last to write."""
        for step in (it for it in self._droppable if is_dropped(vars(it))):
            self.pages[self._writers == step.number] = -1
        self._droppable = [it for it in self._droppable if not is_dropped(vars(it))]

    def _seen(self, step, row):
        """A row's tokens, on which all kinds of state must agree."""
        at = np.arange(step.start[row] + step.count[row])
        seen = self.pages[step.page_table[row, at // PAGE_SIZE], at % PAGE_SIZE]
        if self.capacity.window:
            at = at[max(0, step.start[row] + 1 - self.capacity.window) :]
            held = self.window_pages[step.window_table[row, at // PAGE_SIZE], at % PAGE_SIZE]
            assert list(held) == list(seen[at] + 1000 * at)
        assert not self.capacity.has_slots or self.slots[step.slots[row]] == tuple(seen)
        return seen

    def answer(self, logits, inputs):
        self.in_flight -= 1
        return {} if is_dropped(inputs) else chosen_on_host(logits, Choices.among(inputs)).named()

    def finish(self, *requests):
        for each in requests:
            self.engine.add(each)
        events = []
        while self.engine.is_busy:
            events += self.engine.step()
        return events

    @property
    def computed(self):
        return sum(len(step.tokens) for step in self.steps)

    def assert_all_free(self):
        for pool in (it.pool for it in self.engine.state.managers):
            assert sorted(pool.take() for _ in range(pool.free)) == list(range(pool.size))
