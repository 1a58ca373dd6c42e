"""Rewrites a module's host code, so that a call is one submission and takes its memory from a pool.

IREE allocates and submits for each layer, and its CUDA and HIP drivers wait for the card at each allocation.
After the rewrite all commands go into one command buffer in program order, so no fence is needed.
`step_functions.py` has the functions that the new code calls.
"""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, util

from sharding.compiler.iree import step_functions
from sharding.compiler.iree.liveness import BUFFER, VIEW, Liveness, holds_memory
from sharding.errors import ShardcError
from sharding.ir.communicator import NATIVE_COLLECTIVE

# Commands must name their buffers, and be recorded where they stand.
FLAGS = ("--iree-hal-indirect-command-buffers=false", "--iree-hal-memoization=false")

# No operation whose name starts like this may be left in a function: it would run outside the submission.
_FORBIDDEN = ("hal.device.queue.", "hal.fence.", "io_parameters.", "flow.", "stream.")
_TRANSFERS = (hal.DeviceQueueCopyOp, hal.DeviceQueueFillOp, hal.DeviceQueueUpdateOp)


def in_one_submission(code: bytes, driver: str) -> bytes:
    """Rewrites the text that IREE's `hal` phase gave with `FLAGS`. `driver` is the one that will run it."""
    with ir.Context(load_on_create_dialects=[]) as context, ir.Location.unknown():
        context.enable_multithreading(False)  # the builder already works on several modules at once
        try:
            module = ir.Module.parse(code)
            _rewrite_module(module, driver)
            module.operation.verify()
        except ir.MLIRError as error:
            raise _refusal(error.error_diagnostics[0].message) from None
        return bytes(module.operation.get_asm(binary=True, assume_verified=True))


def _rewrite_module(module: ir.Module, driver: str) -> None:
    """Initializers stay as they are, since they run once, while the module loads."""
    declared = {op.sym_name.value: op for op in module.body if isinstance(op, util.FuncOp)}
    functions = {name: op for name, op in declared.items() if len(op.regions[0].blocks)}
    imports = [name for name in declared if name not in functions]
    if not any(map(_is_entry, functions.values())):
        raise _refusal("it has no public function")
    for name in imports:
        if name not in step_functions.COLLECTIVES:
            raise _refusal(f"it imports `{name}`, which is not a known collective")

    for name, function in functions.items():
        for op in ir.get_ops_of_type(function):
            _rewrite_operation(op)
        _check_rewritten(name, function)
    liveness = Liveness(functions)
    # All are analysed before any is changed, as a release would count as a use.
    releases = [liveness.releases(function) for function in functions.values()]
    for function, own_releases in zip(functions.values(), releases, strict=True):
        _count_references(function, own_releases)
        if _is_entry(function):
            _bracket_as_step(function)
    _add_step_functions(module, imports, driver)


def _is_entry(function: util.FuncOp) -> bool:
    """Whether the host calls it. A CPU's own collective is public only so that IREE keeps it."""
    is_public = function.sym_visibility is None or function.sym_visibility.value == "public"
    return is_public and str(function.sym_name.value) != NATIVE_COLLECTIVE


def _rewrite_operation(op: ir.OpView) -> None:
    """Replaces a queue operation or a fence, and leaves anything else. Deallocations are handled later."""
    with ir.InsertionPoint(op):
        match op:
            case hal.DeviceQueueAllocaOp():
                _replace(op, _allocate(op))
            case hal.CommandBufferCreateOp():
                _replace(op, _step_commands())
            case hal.DeviceQueueExecuteOp():
                _call("step_barrier")
                op.erase()
            case _ if isinstance(op, _TRANSFERS):
                _record_transfer(op)
                _call("step_barrier")
                op.erase()
            case hal.CommandBufferFinalizeOp() | hal.DeviceQueueBarrierOp():
                op.erase()
            case hal.FenceCreateOp() | hal.FenceJoinOp():
                _replace(op, util.NullOp(op.result.type).result)
            case hal.FenceAwaitOp():
                _replace(op, arith.constant(op.result.type, 0))  # the status OK
            case util.StatusCheckOkOp() if _is_zero(op.status):
                op.erase()  # IREE refuses to compile a check that cannot fail
            case hal.BufferLoadOp() | hal.BufferStoreOp() | hal.BufferViewTraceOp():
                _call("step_flush")  # the host touches memory, so the commands so far must have run
            case util.CallOp() if op.callee.value in step_functions.COLLECTIVES:
                callee = step_functions.COLLECTIVES[op.callee.value]
                _replace(op, _call(callee, list(op.operands), [BUFFER, VIEW])[1])
            case hal.BufferViewAssertOp() if _is_collective_result(op.buffer_view):
                op.erase()
            case hal.BufferViewDimOp() if _is_collective_result(op.buffer_view):
                raise _refusal("it reads the shape of a collective's result")


def _is_zero(value: ir.Value) -> bool:
    return isinstance(value.owner, arith.ConstantOp) and value.owner.literal_value == 0


def _is_collective_result(view: ir.Value) -> bool:
    """Once the ranks are connected, such a view is plain bytes and lacks the tensor's shape."""
    call = view.owner
    return isinstance(call, util.CallOp) and call.callee.value in step_functions.COLLECTIVES.values()


def _allocate(op: hal.DeviceQueueAllocaOp) -> ir.Value:
    memory_type = op.memory_types.owner
    if not isinstance(memory_type, hal.MemoryTypeOp):
        raise _refusal("the memory type of an allocation is not a constant")
    if "HostLocal" in str(memory_type.attributes["type"]):  # staging memory, which the pool does not hold
        return _call("step_allocate", [op.result_size, op.memory_types, op.buffer_usage], [BUFFER])[0]
    return _call("step_acquire", [op.result_size], [BUFFER])[0]


def _record_transfer(op: ir.OpView) -> None:
    commands, target = _step_commands(), (op.target_buffer, op.target_offset, op.length)
    if isinstance(op, hal.DeviceQueueCopyOp):
        hal.CommandBufferCopyBufferOp(commands, op.source_buffer, op.source_offset, *target, op.flags)
    elif isinstance(op, hal.DeviceQueueFillOp):
        hal.CommandBufferFillBufferOp(commands, *target, op.pattern, op.flags)
    else:
        size = util.BufferSizeOp(op.source_buffer).result
        hal.CommandBufferUpdateBufferOp(commands, op.source_buffer, size, op.source_offset, *target, op.flags)


def _check_rewritten(name: str, function: util.FuncOp) -> None:
    for op in ir.get_ops_of_type(function):
        kind = op.operation.name
        if kind.startswith(_FORBIDDEN) and not isinstance(op, hal.DeviceQueueDeallocaOp):
            raise _refusal(f"`{kind}` is left in `{name}`")
        if isinstance(op, util.GlobalStoreOp | util.ListSetOp) and holds_memory(op.value):
            raise _refusal(f"`{name}` keeps a buffer by `{kind}`, but the next step would reuse its memory")


def _count_references(function: util.FuncOp, releases: Sequence[tuple[ir.Value, ir.OpView]]) -> None:
    """Hands the caller a reference to each returned buffer, and drops the function's own references."""
    for op in ir.get_ops_of_type(function, util.ReturnOp):
        with ir.InsertionPoint(op):
            for value in op.operands:
                if str(value.type) == BUFFER:
                    _call("step_retain", [value])
    for buffer, last_use in releases:
        is_return = isinstance(last_use, util.ReturnOp)
        with ir.InsertionPoint(last_use) if is_return else ir.InsertionPoint.after(last_use):
            _call("step_release", [buffer])
    for op in ir.get_ops_of_type(function, hal.DeviceQueueDeallocaOp):
        op.erase()


def _bracket_as_step(entry: util.FuncOp) -> None:
    with ir.InsertionPoint.at_block_begin(entry.regions[0].blocks[0]):
        _call("step_enter")
    for op in ir.get_ops_of_type(entry, util.ReturnOp):
        with ir.InsertionPoint(op):
            _call("step_leave")


def _add_step_functions(module: ir.Module, imports: Sequence[str], driver: str) -> None:
    # The parser checks symbols, so it is told of those that only the module defines.
    declarations = step_functions.declarations(imports)
    parsed = ir.Module.parse("\n".join([*declarations, *step_functions.definitions(imports, driver)]))
    for op in list(parsed.body)[len(declarations) :]:
        module.body.append(op)


def _call(function: str, arguments: Sequence[ir.Value] = (), results: Sequence[str] = ()) -> list[ir.Value]:
    return list(util.CallOp(list(map(ir.Type.parse, results)), function, arguments).results)


def _step_commands() -> ir.Value:
    return util.GlobalLoadOp(ir.Type.parse(step_functions.COMMANDS), "step_commands").result


def _replace(op: ir.OpView, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def _refusal(reason: str) -> ShardcError:
    return ShardcError(
        f"the compiled module cannot be rewritten into one submission: {reason}",
        hint="remove any `compiler_flags` from the config; without them, this is a bug in shardc",
    )
