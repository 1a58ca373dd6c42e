"""A signal that asks for an orderly end."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopping:
    def __init__(self) -> None:
        self.signal: int | None = None  # that this process got, or under torchrun any of them
        self.has_work = False  # until the job sets this, there is nothing to finish
        self.on_failure: Callable[[BaseException], None] = lambda error: None  # just before an abrupt exit
        self._was_signalled = False

    def absorbs(self, number: int) -> bool:
        """Note a signal. Only the first is left to the job."""
        is_first, self._was_signalled = not self._was_signalled, True
        self.signal = self.signal or number
        return is_first and self.has_work

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Before there is work, a signal does what it did. A second one kills the process."""
        before = {number: signal.getsignal(number) for number in SIGNALS}

        def handle(number: int, _: object) -> None:
            if not self.absorbs(number):
                signal.signal(number, signal.SIG_DFL if self.has_work else before[signal.Signals(number)])
                signal.raise_signal(number)

        with ExitStack() as restore:
            for number in SIGNALS:
                restore.callback(signal.signal, number, signal.signal(number, handle))
            yield
