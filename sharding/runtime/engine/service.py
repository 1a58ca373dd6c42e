"""The engine on a thread of its own, taking generations from any other."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from sharding.errors import InputError
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.generation import Delta, Generation, MaskNotReady
from sharding.runtime.engine.replicas import Replicas
from sharding.runtime.engine.request import Request

Sink = Callable[[Delta | Exception], None]  # called on the engine's thread; an error ends the job

_ADDED_TOKENS = 2**15  # between two steps, since adding a prompt takes time in proportion to its length


@dataclass(eq=False)
class Job:
    """Generations that were submitted together. Its fields belong to the engine's thread."""

    sink: Sink
    streams: bool
    queued: deque[Generation]
    started: dict[Generation, Request | None] = field(default_factory=dict)  # None while not in the engine
    is_paused: bool = False
    share: int = 0  # how many may be started

    @property
    def unfinished(self) -> int:
        return len(self.queued) + len(self.started)


class Service:
    def __init__(self, engine: Engine | Replicas, batch: int = 1) -> None:
        """The jobs share the `batch` generations that the engine runs at once."""
        self.engine = engine  # for others to look at, not to call
        self.failure: Exception | None = None  # of the engine itself; it takes no more work
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._jobs: dict[Job, None] = {}  # in order of arrival
        self._batch, self._has_changed = batch, False
        self._ready: deque[tuple[Job, Generation]] = deque()  # to be added to the engine
        self._added: dict[Request, tuple[Job, Generation]] = {}
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def held_back(self) -> int:
        """How many unfinished generations are not in the engine."""
        return max(0, sum(job.unfinished for job in self._jobs.copy()) - len(self._added))

    def submit(self, generations: Sequence[Generation], sink: Sink, streams: bool = True) -> Job:
        """Unless it `streams`, each generation comes as one piece."""
        job = Job(sink, streams, deque(generations))
        with self._lock:
            if self._is_closed:
                raise self.failure or InputError("the model is closed")
            self._orders.put(partial(self._open, job))
        return job

    def cancel(self, job: Job) -> None:
        self._orders.put(partial(self._end, job))

    def pause(self, job: Job) -> None:
        """Its generations leave the engine after their next token, until it is resumed."""
        self._orders.put(partial(self._set_paused, job, True))

    def resume(self, job: Job) -> None:
        self._orders.put(partial(self._set_paused, job, False))

    def pieces(self, generations: Sequence[Generation], streams: bool = True) -> Generator[Delta, None, None]:
        """Submit, and yield until all are finished. Whatever ends this early cancels them."""
        news: SimpleQueue[Delta | Exception] = SimpleQueue()
        unfinished, job = len(generations), self.submit(generations, news.put, streams)
        try:
            while unfinished:
                if isinstance(piece := news.get(), Exception):
                    raise piece
                unfinished -= bool(piece.finish)
                yield piece
        finally:
            self.cancel(job)

    def close(self) -> None:
        """Cancel what is left, and wait for the calls under way."""
        with self._lock:
            self._is_closed = True
            self._orders.put(lambda: None)
        self._thread.join()

    def _work(self) -> None:
        try:
            while not self._is_closed:
                is_idle = not (self.engine.is_busy or self._ready or self._has_changed)
                for _ in range(1 if is_idle else self._orders.qsize()):
                    self._orders.get()()
                if self._has_changed:
                    self._share_batch()
                self._add_ready()
                if self.engine.is_busy:
                    self._step()
            for request in self._added:
                self.engine.cancel(request)
            while self.engine.is_busy:
                self.engine.step()
        except Exception as error:
            self.failure = error
        with self._lock:
            self._is_closed = True
        while not self._orders.empty():
            self._orders.get()()
        for job in self._jobs:
            if job.unfinished:
                job.sink(self.failure or InputError("the model is closed"))
        self._jobs = {}
        self._added.clear()
        self._ready.clear()

    def _open(self, job: Job) -> None:
        self._jobs[job], self._has_changed = None, True

    def _set_paused(self, job: Job, is_paused: bool) -> None:
        job.is_paused, self._has_changed = is_paused, True

    def _share_batch(self) -> None:
        """Max-min fairness, so that no job waits for all generations of another. Each may start one."""
        self._has_changed, free = False, self._batch
        self._jobs = dict.fromkeys(job for job in self._jobs if job.unfinished)
        by_need = sorted(self._jobs, key=lambda job: 0 if job.is_paused else job.unfinished)
        for place, job in enumerate(by_need):
            job.share = 0 if job.is_paused else max(1, min(job.unfinished, free // (len(by_need) - place)))
            free -= job.share
        for job in self._jobs:
            while job.queued and len(job.started) < job.share:
                generation = job.queued.popleft()
                job.started[generation] = None
                self._ready.append((job, generation))

    def _add_ready(self) -> None:
        tokens = 0
        while self._ready and tokens < _ADDED_TOKENS:
            job, generation = self._ready.popleft()
            if generation in job.started:
                request = job.started[generation] = generation.remainder()
                self._added[request] = job, generation
                self.engine.add(request)
                tokens += len(request.prompt) + len(request.generated)

    def _withdraw(self, job: Job, generation: Generation) -> None:
        """Take it out of the engine. Its full pages stay in the prefix cache until their room is needed."""
        if request := job.started[generation]:
            del self._added[request]
            self.engine.cancel(request)
            job.started[generation] = None

    def _end(self, job: Job) -> None:
        for generation in job.started:
            self._withdraw(job, generation)
            generation.close()
        job.started.clear()
        job.queued.clear()
        self._has_changed = True

    def _step(self) -> None:
        news: list[tuple[Sink, Delta | Exception]] = []
        advanced: dict[Generation, Job] = {}
        for event in self.engine.step():
            if event.request not in self._added:
                continue
            job, generation = self._added[event.request]
            try:
                generation.advance(event)
            except MaskNotReady as late:
                self._wait_for(late, job, generation)
                continue
            except Exception as error:
                self._end(job)
                news.append((job.sink, error))
                continue
            advanced[generation] = job
            if generation.finish:
                self._withdraw(job, generation)
                generation.close()
                del job.started[generation]
                self._has_changed = True
            if generation.finish or (job.streams and generation.has_news):
                news.append((job.sink, generation.take()))
        self._give_way(reversed(advanced.items()))
        for sink, piece in news:
            sink(piece)

    def _wait_for(self, late: MaskNotReady, job: Job, generation: Generation) -> None:
        self._withdraw(job, generation)
        late.mask.add_done_callback(lambda _: self._orders.put(lambda: self._ready.append((job, generation))))

    def _give_way(self, advanced: Iterable[tuple[Generation, Job]]) -> None:
        """Generations past their job's share leave the engine, and go on later from their last token."""
        for generation, job in advanced:
            if len(job.started) > job.share and generation.tokens and job.started.get(generation):
                self._withdraw(job, generation)
                del job.started[generation]
                job.queued.appendleft(generation)
