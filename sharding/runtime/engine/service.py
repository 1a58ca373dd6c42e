"""The engine on a thread of its own, taking generations from any other."""

import threading
from collections.abc import Callable, Generator, Sequence
from functools import partial
from queue import SimpleQueue

from sharding.errors import InputError
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.generation import Delta, Generation
from sharding.runtime.engine.request import Request

Sink = Callable[[Delta | Exception], None]  # called on the engine's thread; an error ends one generation


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine  # for others to look at, not to call
        self.failure: Exception | None = None  # of the engine itself; it takes no more work
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._open: dict[Request, tuple[Generation, Sink, bool]] = {}
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def submit(self, generations: Sequence[Generation], sink: Sink, streams: bool = True) -> None:
        """Unless it `streams`, each generation comes as one piece."""
        with self._lock:
            if self._is_closed:
                raise self.failure or InputError("the model is closed")
            self._orders.put(partial(self._add, generations, sink, streams))

    def cancel(self, generations: Sequence[Generation]) -> None:
        self._orders.put(partial(self._drop, generations))

    def pieces(self, generations: Sequence[Generation], streams: bool = True) -> Generator[Delta, None, None]:
        """Submit, and yield until all are finished. Whatever ends this early cancels them."""
        news: SimpleQueue[Delta | Exception] = SimpleQueue()
        unfinished = len(generations)
        try:
            self.submit(generations, news.put, streams)
            while unfinished:
                if isinstance(piece := news.get(), Exception):
                    raise piece
                unfinished -= bool(piece.finish)
                yield piece
        finally:
            self.cancel(generations)

    def close(self) -> None:
        """Cancel what is left, and wait for the calls under way."""
        with self._lock:
            self._is_closed = True
            self._orders.put(lambda: None)
        self._thread.join()

    def _work(self) -> None:
        try:
            while not self._is_closed:
                if self.engine.is_busy and self._orders.empty():
                    self._step()
                else:
                    self._orders.get()()
            for request in self._open:
                self.engine.cancel(request)
            while self.engine.is_busy:
                self.engine.step()
        except Exception as error:
            self.failure = error
        with self._lock:
            self._is_closed = True
        while not self._orders.empty():
            self._orders.get()()
        for _, sink, _ in self._open.values():
            sink(self.failure or InputError("the model is closed"))
        self._open.clear()

    def _add(self, generations: Sequence[Generation], sink: Sink, streams: bool) -> None:
        for generation in generations:
            self._open[generation.request] = generation, sink, streams
            if not self._is_closed:
                self.engine.add(generation.request)

    def _drop(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            self._open.pop(generation.request, None)
            self.engine.cancel(generation.request)

    def _step(self) -> None:
        news: list[tuple[Sink, Delta | Exception]] = []
        for event in self.engine.step():
            if event.request not in self._open:
                continue
            generation, sink, streams = self._open[event.request]
            try:
                generation.advance(event)
            except Exception as error:
                self._drop([generation])
                news.append((sink, error))
                continue
            if generation.finish:
                self._drop([generation])
            if generation.finish or (streams and generation.has_news):
                news.append((sink, generation.take()))
        for sink, piece in news:
            sink(piece)
