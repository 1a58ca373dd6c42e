"""What a decoder's bundle can take. The modules check no bounds, so whatever does not fit is refused here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sharding.bundle.manifest import Manifest
from sharding.errors import InputError
from sharding.ir.encoder import Encoder
from sharding.ir.paging import (
    CPU_STEP,
    PAGE_SIZE,
    SCORED_TOKENS,
    SLOTS,
    PoolSizes,
    pages_for,
    ring_pages,
    window_pool,
)


class TooLong(InputError):
    """A request is past the context."""


def check_decoder(manifest: Manifest) -> None:
    if manifest.model.kind != "decoder":
        raise InputError(
            f"this {manifest.model.family} model has `forward` and generates no tokens",
            hint="run it with --inputs FILE --outputs FILE; a text model also takes --prompt TEXT as input",
        )


@dataclass(frozen=True)
class Capacity:
    """The sizes of a decoder's steps and state, and the checks of a request against them."""

    batch: int  # rows at a time
    context: int  # tokens in a row
    pages: int  # for all rows
    vocabulary: int
    step: int = CPU_STEP  # tokens in a step
    outputs: int = SCORED_TOKENS  # of those, the ones that are wanted
    snapshots: int = 0
    refill_at: int | None = None
    has_slots: bool = False  # some state sums up a row's past
    window: int = 0  # of the layers that keep only their window
    encoder: Encoder | None = None
    source_vocabulary: int = 0
    feature_width: int = 0  # of an image's token
    has_position_ids: bool = False  # in time, height and width

    @classmethod
    def of(cls, manifest: Manifest, cache_tokens: int | None = None) -> "Capacity":
        check_decoder(manifest)
        model, limits = manifest.model, manifest.limits
        vocabulary = next(spec.below for spec in model.inputs if spec.name == "tokens")
        assert vocabulary
        if cache_tokens is not None and cache_tokens < 1:
            raise InputError(f"the cache must hold at least 1 token, not {cache_tokens}")
        tokens = cache_tokens or limits.get("tokens")
        return cls(
            batch=limits["batch"],
            context=limits["context"],
            pages=pages_for(tokens) if tokens else limits["batch"] * pages_for(limits["context"]),
            vocabulary=vocabulary,
            step=limits.get("step", CPU_STEP),
            outputs=limits.get("outputs", max(limits["batch"], SCORED_TOKENS)),
            snapshots=limits.get("snapshots", 0),
            refill_at=model.refill_at,
            has_slots=any(cache.shape[0] == SLOTS for device in manifest.devices for cache in device.caches),
            window=model.window or 0,
            encoder=model.encoder,
            source_vocabulary=next((it.below or 0 for it in model.encoder_inputs), 0),
            feature_width=next((int(it.shape[-1]) for it in model.inputs if it.name == "image_features"), 0),
            has_position_ids=any(it.name == "places" for it in model.inputs),
        )

    @property
    def pools(self) -> PoolSizes:
        window_pages = (
            window_pool(self.window, self.pages, self.batch, self.snapshots) if self.ring else self.pages
        )
        sources = self.encoder.pages(self.batch, self.context) if self.encoder else 0
        return PoolSizes(self.pages, self.batch + self.snapshots, window_pages if self.window else 0, sources)

    @property
    def source_pages(self) -> int:
        """Of one source."""
        return self.encoder.pages(1, self.context) if self.encoder else 0

    @property
    def ring(self) -> int:
        """The pages that the pool has for each row's windows; 0 if it has as many as for the other layers."""
        ring = ring_pages(self.window)
        return ring if self.window and (self.has_slots or ring < pages_for(self.context)) else 0

    @property
    def longest(self) -> int:
        """A row must fit into the pool by itself."""
        return min(self.context, self.pages * PAGE_SIZE)

    def just_for(self, lengths: Iterable[int], snapshots: int = 0) -> "Capacity":
        """With no more room than rows that grow to these lengths can use."""
        longest = sorted(lengths, reverse=True)[: self.batch]
        pages = min(self.pages, sum(map(pages_for, longest)))
        return replace(self, batch=len(longest), pages=pages, snapshots=min(self.snapshots, snapshots))

    def check(self, prompt: Sequence[int], new_tokens: int, name: str) -> None:
        if not len(prompt):
            raise InputError(f"{name} has no tokens", hint="a model needs one to continue from")
        if len(prompt) + new_tokens > self.longest:
            room = self.longest - len(prompt)
            raise self.too_long(
                f"{name} has {len(prompt)} tokens, and with {new_tokens} new that is",
                f"ask for at most {room} new tokens" if room > 0 else "shorten the prompt",
            )
        self.check_tokens(prompt, name)

    def check_source(self, tokens: Sequence[int], name: str) -> None:
        """An encoder's input."""
        if not tokens:
            raise InputError(f"{name} has no tokens", hint="an encoder needs one to read")
        if len(tokens) > self.context:
            raise TooLong(
                f"{name} has {len(tokens)} tokens, past the bundle's `limits.context` of {self.context}",
                hint="shorten the prompt, or export with a larger limit",
            )
        replace(self, vocabulary=self.source_vocabulary).check_tokens(tokens, name)

    def check_tokens(self, tokens: Iterable[int], name: str) -> None:
        if (outside := next((it for it in tokens if not 0 <= it < self.vocabulary), None)) is not None:
            raise InputError(
                f"token {outside} of {name} is outside the vocabulary of {self.vocabulary} tokens",
                hint=f"ids go from 0 to {self.vocabulary - 1}",
            )

    def too_long(self, what: str, way_out: str) -> TooLong:
        if self.longest < self.context:
            hint = f"{way_out}, or make the cache larger"
            return TooLong(f"{what} past the {self.longest} tokens that the cache holds", hint=hint)
        return TooLong(
            f"{what} past the bundle's `limits.context` of {self.context}",
            hint=f"{way_out}, or export with a larger limit",
        )
