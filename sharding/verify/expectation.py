"""What a bundle should give, and how far off it is. Nothing here needs torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sharding.ir.batch import Choices
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.padded import chosen_on_host
from sharding.theta.layout import Array, Shape


@dataclass(frozen=True)
class Cost:
    """Of `quantize`. A model without logits has only `error`."""

    samples: str  # what it was measured on
    tokens: int = 0
    kl_divergence: float | None = None  # in nats, the mean over the tokens
    top_token_agreement: float | None = None
    error: float | None = None  # the root of the outputs' squared error, as a share of their own

    def describe(self) -> str:
        if self.kl_divergence is None:
            return f"quantizing changes the outputs by {self.error:.1%} of their size, on {self.samples}"
        return (
            f"quantizing costs a KL divergence of {self.kl_divergence:.3g} from the original, with "
            f"{self.top_token_agreement:.1%} top-token agreement, "
            f"over {self.tokens:,} tokens of {self.samples}"
        )


@dataclass(frozen=True)
class Wanted:
    """A result of the reference, or every `step`-th of its elements."""

    shape: Shape
    values: Array  # flat
    by_row: bool  # one token's huge activations would hide every other's errors, so rows count singly
    is_exact: bool = False  # it is computed from integers alone
    step: int = 1
    largest: Array | None = None  # for each of a sample, the largest value of its row or of the whole

    def sampled(self, step: int) -> Self:
        whole = self.values.reshape(self.shape)
        largest = np.broadcast_to(_largest(whole, -1 if self.by_row else None), self.shape).flat[::step]
        return type(self)(
            self.shape, self.values[::step], self.by_row, self.is_exact, step, largest.astype(np.float32)
        )

    def error_of(self, got: Array) -> float:
        if [it for it in got.shape if it != 1] != [it for it in self.shape if it != 1]:
            return np.inf
        if self.largest is None:
            error = relative_error(got, self.values.reshape(self.shape), -1 if self.by_row else None)
        elif np.isnan(got).any():
            error = np.inf
        else:
            error = relative_error(got.reshape(-1)[:: self.step], self.values, None, self.largest)
        return max(
            error, float(self.is_exact and not np.array_equal(got.reshape(-1)[:: self.step], self.values))
        )


@dataclass(frozen=True)
class Call:
    function: str
    inputs: Values
    wanted: Mapping[str, Wanted]  # by the names of the results of any stage
    by_token: bool = False  # what its layers hand on is listed token by token, without rows

    def errors(self, got: Values) -> Iterator[tuple[str, float]]:
        for name in (name for name in got if name in self.wanted):
            mine = (
                got[name].reshape(-1, *got[name].shape[2:])
                if self.by_token and name != "logits"
                else got[name]
            )
            yield name, self.wanted[name].error_of(mine)
        if (
            self.by_token
            and "logits" in self.wanted
            and "next_tokens" in got
            and np.isfinite(got["logits"].max(1)).all()
        ):
            # Rounding may change which token is the likeliest, so the choice is held to the module's logits.
            own = chosen_on_host(list(got["logits"]), Choices.among(self.inputs))
            yield "next_tokens", float(not np.array_equal(got["next_tokens"], own.next_tokens))
            yield "logprobs", float(np.nan_to_num(np.abs(got["logprobs"] - own.logprobs), nan=np.inf).max())


@dataclass(frozen=True)
class Expectation:
    reference: str  # whose results these are
    tolerance: float
    pools: PoolSizes
    calls: Sequence[Call]
    weights: str | None = None  # their identity
    cost: Cost | None = None
    spare: range = range(0)  # the calls of a row with an image, which no other call depends on


def relative_error(got: Array, wanted: Array, axis: int | None, largest: Array | None = None) -> float:
    """The largest difference, as a share of the largest wanted value along `axis`. Never NaN."""
    if got.size != wanted.size or got.squeeze().shape != wanted.squeeze().shape:
        return np.inf
    got, wanted = got.astype(np.float64).reshape(wanted.shape), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite]) or not np.isfinite(got[finite]).all():
        return np.inf
    difference = np.abs(np.where(finite, got, 0) - np.where(finite, wanted, 0))
    return float((difference / (_largest(wanted, axis) if largest is None else largest)).max(initial=0))


def _largest(wanted: Array, axis: int | None) -> Array:
    sizes = np.abs(np.where(np.isfinite(wanted), wanted, 0).astype(np.float64))
    largest: Array = sizes.max(axis, keepdims=True, initial=np.finfo(np.float32).tiny)
    return largest
