"""What every kind of state answers."""

from concurrent.futures import Future

from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.theta.layout import Array

SNAPSHOT_INTERVAL = 512  # tokens of a prompt


class Manager:
    """Keeps one kind of state for each sequence. These defaults suit a kind that tokens do not change.

    Every stage sees the calls in the same order. So state counts as written, or as free again, from the
    moment that a step is submitted.
    """

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        """Make room to compute its tokens up to `stop`. False if there is none."""
        return True

    def share(self, sequence: Sequence, stop: int) -> None:
        """Take the state after its first `stop` tokens from the prefix cache, which `cached` found there."""

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Give the child the parent's state. Whichever writes to it first gets a copy."""

    def truncate(self, sequence: Sequence, stop: int) -> bool:
        """Forget its tokens from `stop` on. False if this kind cannot go back so far."""
        return True

    def keep_way_back(self, sequence: Sequence) -> bool:
        """Its next tokens are drafts, which may have to be forgotten. False if there is no room for that."""
        return True

    def way_back(self, sequence: Sequence, stop: int) -> int:
        """Where to truncate so that its tokens from `stop` on are forgotten."""
        return stop

    def release(self, sequence: Sequence, *, is_spoiled: bool = False) -> None:
        """Let go of its state. The prefix cache keeps what it can, unless that `is_spoiled` by NaN."""

    def cached(self, sequence: Sequence, stop: int) -> int:
        """The most tokens, up to `stop`, after which the prefix cache has the state."""
        return stop

    def limit(self, sequence: Sequence, stop: int) -> int:
        """Where its next chunk should end, at `stop` or before. At `sequence.computed`, it must wait."""
        return stop

    def advance(self, span: Span) -> None:
        """Note that these tokens are computed, or will be by a submitted step, and are no drafts."""

    def inputs(self, spans: list[Span], width: int) -> dict[str, Array]:
        """Its fields of a `Batch`, whose tables have this width."""
        return {}

    def awaited(self) -> Future[Values] | None:
        """The oldest call that some sequence waits for."""
        return None
