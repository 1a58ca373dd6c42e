"""Finds where a function of IREE's host code is done with each buffer, so that the pool can reuse it.

A function owns one reference to each buffer that a call gives it, allocations included. Where the last use is
uncertain the reference is kept, and the pool gets the buffer back when the step ends.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from iree.compiler import ir
from iree.compiler.dialects import hal, util

BUFFER, VIEW = "!hal.buffer", "!hal.buffer_view"


def holds_memory(value: ir.Value) -> bool:
    return str(value.type) in (BUFFER, VIEW)


@dataclass
class _Uses:
    """The uses of a buffer and of its aliases: the views, subspans and other values that share its memory."""

    users: list[ir.OpView] = field(default_factory=list)
    returned: list[tuple[int, ir.Value]] = field(default_factory=list)  # each with its place in the results
    escapes: bool = False  # it is passed to another block or region, where it is not followed


class Liveness:
    """The liveness analysis of one module, whose functions with a body are given by name."""

    def __init__(self, functions: Mapping[str, util.FuncOp]) -> None:
        self._functions = functions
        self._uses_of_arguments: dict[tuple[str, int], _Uses] = {}

    def releases(self, function: util.FuncOp) -> list[tuple[ir.Value, ir.OpView]]:
        """Each buffer that the function may release, with the operation that uses it last on some path."""
        return [
            (result, last_use)
            for call in ir.get_ops_of_type(function, util.CallOp)
            for result in call.results
            if str(result.type) == BUFFER
            for last_use in self._last_uses(result, call, function)
        ]

    def _last_uses(self, buffer: ir.Value, call: util.CallOp, function: util.FuncOp) -> list[ir.OpView]:
        # A collective gives a buffer together with a view of it.
        uses = self._follow([buffer, *(result for result in call.results if str(result.type) == VIEW)])
        block = call.operation.block
        # The pool counts references to whole buffers only, so a returned alias needs the function's own.
        is_tracked = not uses.escapes and all(value == buffer for _, value in uses.returned)
        if is_tracked and all(user.operation.block == block for user in uses.users):
            last_use = call
            for user in uses.users:
                if last_use.is_before_in_block(user):
                    last_use = user
            return [last_use]
        # Across branches, IREE's own deallocation marks the last use.
        direct_users = [use.owner for use in buffer.uses]
        if deallocations := [user for user in direct_users if isinstance(user, hal.DeviceQueueDeallocaOp)]:
            return deallocations
        if is_tracked and block == function.regions[0].blocks[0]:  # every path starts there
            return list(ir.get_ops_of_type(function, util.ReturnOp))
        return []

    def _follow(self, aliases: list[ir.Value]) -> _Uses:
        uses, pending, seen = _Uses(), list(aliases), set(aliases)
        while pending:
            value = pending.pop()
            for use in value.uses:
                user, results = use.owner, []
                uses.users.append(user)
                if isinstance(user, util.ReturnOp):
                    uses.returned.append((use.operand_number, value))
                elif isinstance(user, util.CallOp):
                    results = self._results_aliasing(user, use.operand_number)
                elif len(user.regions) or user.has_trait(ir.IsTerminatorTrait):
                    uses.escapes = True
                else:
                    results = list(user.results)
                found = [result for result in results if holds_memory(result) and result not in seen]
                seen.update(found)
                pending += found
        return uses

    def _results_aliasing(self, call: util.CallOp, argument: int) -> list[ir.Value]:
        """The results of a call that may share memory with one of its arguments."""
        name = call.callee.value
        if name not in self._functions:  # a collective, whose result is new memory
            return []
        if (name, argument) not in self._uses_of_arguments:
            value = self._functions[name].regions[0].blocks[0].arguments[argument]
            self._uses_of_arguments[name, argument] = self._follow([value])
        uses = self._uses_of_arguments[name, argument]
        return list(call.results) if uses.escapes else [call.results[place] for place, _ in uses.returned]
