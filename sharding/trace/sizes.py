"""Dynamic sizes during a trace, and the proof that the trace holds for all their values."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from sharding.ir.graph import Size
from sharding.ir.source_location import SourceLocation, refusal
from sharding.trace.replacing import replaced
from sharding.trace.source_locations import current_location, is_model_code
from sharding.trace.torch_private import SymbolicSizes, expression_of

Point = dict[sympy.Symbol, int]

DYNAMIC_HINT = (
    "write it with tensor operations on `x.shape[...]`, or give this size as a number under `inputs`"
)


@dataclass(frozen=True)
class Branch:
    """A Python condition on a size, and sizes at which it goes the other way."""

    condition: Any
    location: SourceLocation | None
    otherwise_at: Point


class _Guards(list[Any]):
    """torch's list of assumptions, which also notes where each was made."""

    def __init__(self) -> None:
        self.locations: list[SourceLocation | None] = []

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.locations.append(current_location())


class Sizes:
    """The symbolic sizes of one trace, and what torch and the model have assumed of them."""

    def __init__(
        self, limits: Mapping[str, int], minimums: Mapping[str, int], branch_at: Point | None = None
    ) -> None:
        """The model's own conditions on sizes are decided at `branch_at`, where that names the size."""
        self._guards, self.minimums = _Guards(), minimums
        self.torch = SymbolicSizes(self._guards)
        self.branches: dict[Any, Branch] = {}
        self._limits = {_symbol(name): limit for name, limit in limits.items()}
        self._least = {_symbol(name): minimums.get(name, 1) for name in limits}
        # Unlike and unusual values, so that no two sizes look equal by chance.
        primes = (sympy.prime(rank) for rank in itertools.count(5))
        self._examples = {
            symbol: max(2, min(limit, next(primes) * self._least[symbol]))
            for symbol, limit in self._limits.items()
        }
        self._branch_at = self._examples | (branch_at or {})
        self._symbolic = {it: self.torch.new_size(it.name, example) for it, example in self._examples.items()}
        self._names = {expression_of(size)[0]: symbol for symbol, size in self._symbolic.items()}

    def symbolic(self, size: int | str) -> Any:
        return self._symbolic[_symbol(size)] if isinstance(size, str) else size

    def expression(self, size: Any) -> Size:
        """A torch size as a number, or in terms of the sizes' names. Anything else stays as it is."""
        if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
            return size
        expression, kind = expression_of(size)
        result = expression.xreplace(self._names)
        return result if result.free_symbols else kind(result)

    @contextmanager
    def watching_branches(self) -> Iterator[None]:
        """torch takes sizes to be 2 or more, and would quietly settle `if length > 1` for all of them."""

        def deciding(kind: type, name: str, as_condition: Callable[..., Any] | None = None) -> Any:
            """A method that gives the model's code a plain bool, as it would get outside a trace."""
            original = getattr(kind, name)

            def watched(*operands: Any) -> Any:
                if not is_model_code(sys._getframe(1)):
                    return original(*operands)
                condition = (as_condition or original)(*operands)
                return self._branch(condition) if isinstance(condition, torch.SymBool) else condition

            return replaced(kind, name, watched)

        with ExitStack() as patches:
            patches.enter_context(deciding(torch.SymBool, "__bool__", lambda condition: condition))
            patches.enter_context(deciding(torch.SymInt, "__bool__", lambda size: size != 0))
            for name in ("eq", "ne", "lt", "le", "gt", "ge"):
                patches.enter_context(deciding(torch.SymInt, f"__{name}__"))
            yield

    def _branch(self, symbolic: torch.SymBool) -> bool:
        condition = sympy.sympify(self.expression(symbolic))
        taken = bool(condition.xreplace(self._branch_at))
        if condition not in self.branches:
            for point in self._telling_points(condition, smallest=1):
                if bool(condition.xreplace(point)) != taken:
                    self.branches[condition] = Branch(condition, current_location(), point)
                    break
        return taken

    def check_assumptions(self) -> None:
        """Refuse a trace for which torch assumed something that is false within the limits."""
        for guard, location in zip(self._guards, self._guards.locations, strict=True):
            assumed = guard.expr.xreplace(self._names)
            # That two sizes differ only ever chooses between equal ways to lay a tensor out.
            claim = assumed.replace(sympy.Ne, lambda *_: sympy.true)
            claim = claim.replace(sympy.Lt, sympy.Le).replace(sympy.Gt, sympy.Ge)
            for point in self._telling_points(claim, smallest=2):
                if not claim.xreplace(point):
                    if fixed := [it for it, size in self._examples.items() if assumed == sympy.Eq(it, size)]:
                        cause = f"it turns the dynamic size `{fixed[0]}` into one fixed number"
                        raise refusal(
                            cause, location, f"`int`, `len`, `range` and loops do that; {DYNAMIC_HINT}"
                        )
                    cause = f"it holds only where {assumed}, and `limits` allow {describe(point)}"
                    raise refusal(cause, location, f"change the limit or `model.minimums`, or {DYNAMIC_HINT}")

    def check_slice(self, size: Size, bounds: Sequence[Size], kept: Size) -> None:
        """torch takes sizes to be 2 or more, so it notes no assumption for a slice such as `x[:, -2:]`."""
        small, small_kept, *small_bounds = (
            int(it.subs(self._least)) if isinstance(it, sympy.Expr) else it for it in (size, kept, *bounds)
        )
        if len(range(small)[slice(*small_bounds)]) != small_kept:
            cause = f"its slice keeps {kept} of {size} indices, which is wrong where dynamic sizes are 1"
            raise refusal(cause, current_location(), DYNAMIC_HINT)

    def _telling_points(self, condition: Any, smallest: int) -> Iterator[Point]:
        """Both ends of each size's range, and the neighbours of the numbers that the condition names."""
        symbols = sorted(condition.free_symbols, key=str)
        choices = []
        for symbol in symbols:
            limit, least = self._limits[symbol], max(smallest, self._least[symbol])
            marks = {
                max(2, least),
                limit,
                self._examples[symbol],
                *(abs(int(n)) for n in condition.atoms(sympy.Integer)),
            }
            near = {mark + step for mark in marks for step in (-1, 0, 1)}
            choices.append(sorted(size for size in near if least <= size <= limit))
        return (dict(zip(symbols, sizes, strict=True)) for sizes in itertools.product(*choices))


def _symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def describe(point: Point) -> str:
    return " and ".join(f"{symbol} = {size}" for symbol, size in point.items())
