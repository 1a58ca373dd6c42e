"""Rewrites a compiled module's host code, so that a call is one submission and allocates nothing.

IREE allocates and submits for each layer, and its CUDA and HIP drivers wait for the card at each allocation.
Here all commands go into one command buffer, in the order of the program, so no fence is needed. Memory comes
from a pool, and returns to it after its last use. `step.mlir` has the functions that the new code calls.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from sharding.errors import ShardcError
from sharding.files import key_of

# Commands must name their buffers, and be recorded where they stand.
FLAGS = ("--iree-hal-indirect-command-buffers=false", "--iree-hal-memoization=false")
_SUPPORT = Path(__file__).with_name("step.mlir").read_text()

_BUFFER, _VIEW, _COMMANDS = "!hal.buffer", "!hal.buffer_view", "!hal.command_buffer"
_NAME = r"%[\w$.-]+"
_FUNCTION = re.compile(r"^(  util\.func (public|private) [^\n]*\{)\n(.*?)\n  \}$", re.MULTILINE | re.DOTALL)
_IMPORT = re.compile(r"util\.func private @comm\.(\w+)\(")
_STATEMENT = re.compile(rf"\s*(?:((?:{_NAME}(?::\d+)?(?:, )?)+) = )?([\w.]+)(.*)", re.DOTALL)
_NEEDLESS = ("hal.command_buffer.finalize", "hal.device.queue.barrier", "hal.fence.await")
_CHECKS = ("util.status.check_ok", "hal.buffer_view.assert")
_TRANSFERS = {"copy": "copy_buffer", "fill": "fill_buffer", "update": "update_buffer"}


@cache
def digest() -> str:
    """For the compile cache, since the source does not show what is done to it here."""
    return key_of(_SUPPORT, Path(__file__).read_text())


def in_one_submission(module: bytes) -> bytes:
    """`module` is the text after IREE's `hal` phase."""
    text = module.decode()
    rewritten = _FUNCTION.sub(lambda it: f"{it[1]}\n{_rewrite(it[3], it[2] == 'public')}\n  }}", text)
    body, end, resources_after = rewritten.partition("\n}")
    driver = "local" if "@step_through_memory(" in text else "hip" if '"rocm-hsaco-fb"' in text else "cuda"
    collectives = [_collective(name, driver) for name in _IMPORT.findall(text)]
    return "\n".join([body, _SUPPORT, *collectives, end + resources_after]).encode()


def _rewrite(body: str, is_entry: bool) -> str:
    # A dispatch lists its bindings on lines of their own.
    statements = re.split(r"\n(?! {6,}\(| *\]\))", body)
    staging = set(re.findall(rf'({_NAME}) = hal\.memory_type<"[^"]*HostLocal', body))
    # The waits go, and what a collective on the cards gives has no shape.
    unchecked = set(re.findall(rf"({_NAME}) = (?:hal\.fence\.await|util\.call @comm\.)", body))
    queued = [
        new for number, old in enumerate(statements) for new in _queued(old, number, staging, unchecked)
    ]
    lines = [_call("enter")] * is_entry
    for statement, after in zip(queued, _releases(queued), strict=True):
        if statement.lstrip().startswith("util.return"):
            kept = [name for name, type in _returned(statement) if type == _BUFFER]
            lines += [*(_call("retain", it) for it in kept), *after, *[_call("leave")] * is_entry, statement]
        else:
            lines += [statement, *after]
    return "\n".join(lines)


def _queued(statement: str, number: int, staging: set[str], unchecked: set[str]) -> Iterator[str]:
    """What takes a statement's place."""
    parts = _STATEMENT.fullmatch(statement)
    result, operation, rest = parts.groups() if parts else (None, "", "")
    own = f"%step{number}"

    def operand(key: str) -> str:
        return str(re.findall(rf"{re.escape(key)}({_NAME}(?:#\d+)?)", rest)[0])

    if operation == "hal.device.queue.alloca":
        size, type, usage = operand("{"), operand("type("), operand("usage(")
        if type in staging:
            call = f"util.call @step_allocate({size}, {type}, {usage})"
            yield f"{result} = {call} : (index, i32, i32) -> {_BUFFER}"
        else:
            yield f"{result} = util.call @step_take({size}) : (index) -> {_BUFFER}"
    elif operation == "hal.device.queue.dealloca":
        yield f"// last use of {operand('buffer(')}"
    elif operation == "hal.command_buffer.create":
        yield f"{result} = util.global.load @step_commands : {_COMMANDS}"
    elif operation == "hal.device.queue.execute":
        yield _call("barrier")
    elif transfer := _TRANSFERS.get(operation.removeprefix("hal.device.queue.")):
        yield f"{own} = util.global.load @step_commands : {_COMMANDS}"
        yield f"hal.command_buffer.{transfer}<{own} : {_COMMANDS}>{re.split(r'signal[(][^)]*[)]', rest)[1]}"
        yield _call("barrier")
    elif operation in ("hal.fence.create", "hal.fence.join"):
        yield f"{result} = util.null : !hal.fence"
    elif operation == "hal.buffer.load":
        yield from (_call("flush"), statement)
    elif operation == "util.call" and (name := re.match(r" @comm\.(\w+)", rest)):
        call = f"util.call @step_{name[1]}({operand('(')})"
        yield f"{own}, {result} = {call} : ({_VIEW}) -> ({_BUFFER}, {_VIEW})"
    elif operation in _NEEDLESS or (operation in _CHECKS and re.findall(_NAME, rest)[0] in unchecked):
        pass
    elif operation.startswith(("hal.device.queue.", "hal.fence.")):
        raise ShardcError(f"the compiler wrote `{operation}`, which shardc cannot put into one submission")
    else:
        yield statement


def _releases(statements: list[str]) -> list[list[str]]:
    """For each statement, the calls that give back the buffers which nothing after it uses."""
    releases: list[list[str]] = [[] for _ in statements]
    owned: dict[str, list[str]] = {}  # by the name of a call's results
    sources: dict[str, set[str]] = {}  # the calls whose buffers a value may stand for
    last_use: dict[str, int] = {}
    is_straight = not any(it.lstrip().startswith("^") or it.endswith("{") for it in statements)
    for at, statement in enumerate(statements):
        parts = _STATEMENT.fullmatch(statement)
        results = re.findall(_NAME, parts[1] or "") if parts else []
        used = set().union(*(sources.get(name, ()) for name in re.findall(_NAME, statement)))
        if parts and parts[2] == "util.call" and results:
            owned[results[0]] = _buffers_among(parts[1], statement.rpartition("->")[2])
            sources |= {name: {results[0]} for name in results}
            last_use[results[0]] = at
        elif _BUFFER in statement:
            sources |= dict.fromkeys(results, used)
        last_use |= dict.fromkeys(used, at)
    for owner, at in last_use.items():
        statement = statements[at].lstrip()
        if statement.startswith("util.return"):
            # The caller can give back only a block itself. Anything else stays taken until the step ends.
            names = [name.partition("#")[0] for name, _ in _returned(statement)]
            can_release = is_straight and all(it == owner or owner not in sources.get(it, ()) for it in names)
        else:
            # Where there are branches, only IREE knows that a use is the last.
            can_release = is_straight or statement == f"// last use of {owner}"
        releases[at] += [_call("release", buffer) for buffer in owned[owner] if can_release]
    return releases


def _buffers_among(results: str, types: str) -> list[str]:
    first, _, count = results.partition(":")
    names = [f"{first}#{at}" for at in range(int(count))] if count else results.split(", ")
    # The first result of a layer is tied to an argument, and is written as that argument's name.
    listed = types.partition(" loc(")[0].strip(" ()").split(", ")
    return [name for name, type in zip(names, listed, strict=True) if type == _BUFFER]


def _returned(statement: str) -> list[tuple[str, str]]:
    names, _, types = statement.strip().removeprefix("util.return").partition(" : ")
    return list(zip(names.strip().split(", "), types.split(", "), strict=True)) if types else []


def _call(function: str, buffer: str = "") -> str:
    return f"util.call @step_{function}({buffer}) : ({_BUFFER if buffer else ''}) -> ()"


def _without_the_host(name: str, driver: str) -> str:
    """The commands that fill `%taken`, of `%whole` bytes, from the ranks' `%given`, of `%length`."""

    def collective(operation: str, source: str, length: str, count: str) -> str:
        return (
            f"hal.command_buffer.collective<%commands : {_COMMANDS}> channel(%channel : !hal.channel)"
            f" op(<{operation}>) send({source} : {_BUFFER})[%c0, {length}]"
            f" recv(%taken : {_BUFFER})[%c0, %whole] count({count})"
        )

    if driver == "local":
        address = "\n".join(
            f"%{it} = util.global.load @step_communicator_{it} : index" for it in ("high", "low")
        )
        call = "util.call @step_through_memory(%given, %taken, %length, %whole, %high, %low)"
        return f"{address}\n{call} : ({_BUFFER}, {_BUFFER}, index, index, index, index) -> ()"
    if name == "all_reduce":
        total = collective("all_reduce with sum : f32", "%given", "%length", "%count")
        return f"%c4 = arith.constant 4 : index\n%count = arith.divui %length, %c4 : index\n{total}"
    if driver != "hip":
        return collective("all_gather : ui8", "%given", "%length", "%length")
    # IREE gives RCCL's gather a wrong address. So the ranks add up their bytes, each set among zeros.
    return f"""
  %zero = arith.constant 0 : i8
  %rank, %all = hal.channel.rank_and_count<%channel : !hal.channel> : i32, i32
  %own = arith.index_cast %rank : i32 to index
  %place = arith.muli %own, %length : index
  hal.command_buffer.fill_buffer<%commands : {_COMMANDS}> target(%taken : {_BUFFER})[%c0, %whole]
    pattern(%zero : i8) flags("None")
  {_call("barrier")}
  util.call @step_copy(%given, %c0, %taken, %place, %length)
    : ({_BUFFER}, index, {_BUFFER}, index, index) -> ()
  {collective("all_reduce with sum : ui8", "%taken", "%whole", "%whole")}"""


def _collective(name: str, driver: str) -> str:
    """Once the ranks are connected it is one more command. Until then, the host's `comm` serves it."""
    return f"""
util.func private @step_{name}(%view: {_VIEW}) -> ({_BUFFER}, {_VIEW})
    attributes {{inlining_policy = #util.inline.never}} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ranks = util.global.load @step_ranks : index
  %is_connected = arith.cmpi ne, %ranks, %c0 : index
  cf.cond_br %is_connected, ^cards, ^host
^host:
  {_call("flush")}
  %answer = util.call @comm.{name}(%view) : ({_VIEW}) -> {_VIEW}
  %hosts = hal.buffer_view.buffer<%answer : {_VIEW}> : {_BUFFER}
  util.return %hosts, %answer : {_BUFFER}, {_VIEW}
^cards:
  %given = hal.buffer_view.buffer<%view : {_VIEW}> : {_BUFFER}
  %length = hal.buffer.length<%given : {_BUFFER}> : index
  %whole = arith.muli %length, {"%ranks" if name == "all_gather" else "%c1"} : index
  %taken = util.call @step_take(%whole) : (index) -> {_BUFFER}
  %commands = util.global.load @step_commands : {_COMMANDS}
  %channel = util.global.load @step_channel : !hal.channel
  {_without_the_host(name, driver)}
  {_call("barrier")}
  %byte = hal.element_type<i8> : i32
  %dense = hal.encoding_type<dense_row_major> : i32
  %bytes = hal.buffer_view.create buffer(%taken : {_BUFFER})[%c0, %whole] shape([%whole])
    type(%byte) encoding(%dense) : {_VIEW}
  util.return %taken, %bytes : {_BUFFER}, {_VIEW}
}}"""
