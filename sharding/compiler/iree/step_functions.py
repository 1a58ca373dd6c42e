"""The MLIR that `one_submission.py` adds to a module: `step.mlir`, and a function for each collective."""

from collections.abc import Sequence
from pathlib import Path

from sharding.ir.communicator import NATIVE_COLLECTIVE
from sharding.targets import DRIVERS

COMMANDS = "!hal.command_buffer"
# For each import from the host, the function that is called in its place.
COLLECTIVES = {"comm.all_reduce": "step_all_reduce", "comm.all_gather": "step_all_gather"}
_ALWAYS_ON_THE_HOST = {"comm.to_experts": "step_to_experts", "comm.from_experts": "step_from_experts"}
COLLECTIVES |= _ALWAYS_ON_THE_HOST

_NATIVE_ARGUMENTS = "(!hal.buffer, !hal.buffer, index, index, index, index)"


def declarations(imports: Sequence[str]) -> list[str]:
    """One operation for each symbol of the module that the definitions may refer to."""
    return [
        "util.global private @__device_0 : !hal.device",
        f"util.func private @{NATIVE_COLLECTIVE}{_NATIVE_ARGUMENTS}",
        *(f"util.func private @{name}(!hal.buffer_view) -> !hal.buffer_view" for name in imports),
    ]


def definitions(imports: Sequence[str], driver: str) -> list[str]:
    common = Path(__file__).with_name("step.mlir").read_text()
    return [common, *(_collective(name, driver) for name in imports)]


def _collective(name: str, driver: str) -> str:
    """A function that records the collective, or calls the host while the ranks are not connected."""
    gathers = name == "comm.all_gather"
    header = f"""
util.func private @{COLLECTIVES[name]}(%view: !hal.buffer_view) -> (!hal.buffer, !hal.buffer_view)
    attributes {{inlining_policy = #util.inline.never}}"""
    on_the_host = f"""
  util.call @step_flush() : () -> ()
  %host_view = util.call @{name}(%view) : (!hal.buffer_view) -> !hal.buffer_view
  %host_buffer = hal.buffer_view.buffer<%host_view : !hal.buffer_view> : !hal.buffer
  util.return %host_buffer, %host_view : !hal.buffer, !hal.buffer_view"""
    if name in _ALWAYS_ON_THE_HOST:
        return f"{header} {{{on_the_host}\n}}"
    return f"""{header} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %ranks = util.global.load @step_ranks : index
  %is_connected = arith.cmpi ne, %ranks, %c0 : index
  cf.cond_br %is_connected, ^device, ^host
^host:{on_the_host}
^device:
  %send = hal.buffer_view.buffer<%view : !hal.buffer_view> : !hal.buffer
  %send_bytes = hal.buffer.length<%send : !hal.buffer> : index
  %recv_bytes = arith.muli %send_bytes, {"%ranks" if gathers else "%c1"} : index
  %recv = util.call @step_acquire(%recv_bytes) : (index) -> !hal.buffer
  %commands = util.global.load @step_commands : {COMMANDS}
  %channel = util.global.load @step_channel : !hal.channel
  {_on_the_device(gathers, driver)}
  util.call @step_barrier() : () -> ()
  %byte = hal.element_type<i8> : i32
  %dense = hal.encoding_type<dense_row_major> : i32
  %bytes = hal.buffer_view.create buffer(%recv : !hal.buffer)[%c0, %recv_bytes] shape([%recv_bytes])
    type(%byte) encoding(%dense) : !hal.buffer_view
  util.return %recv, %bytes : !hal.buffer, !hal.buffer_view
}}"""


def _on_the_device(gathers: bool, driver: str) -> str:
    """The commands that fill `%recv` from every rank's `%send`."""
    if driver == DRIVERS["cpu"]:
        return f"""
  %high = util.global.load @step_communicator_high : index
  %low = util.global.load @step_communicator_low : index
  util.call @{NATIVE_COLLECTIVE}(%send, %recv, %send_bytes, %recv_bytes, %high, %low)
    : {_NATIVE_ARGUMENTS} -> ()"""
    if not gathers:
        return f"""
  %c4 = arith.constant 4 : index
  %count = arith.divui %send_bytes, %c4 : index
  {_on_the_channel("all_reduce with sum : f32", "%send", "%count")}"""
    if driver != DRIVERS["rocm"]:
        return _on_the_channel("all_gather : ui8", "%send", "%send_bytes")
    # IREE gives RCCL's all-gather a wrong address. So the ranks add up their bytes, each set among zeros.
    return f"""
  %zero = arith.constant 0 : i8
  %rank, %rank_count = hal.channel.rank_and_count<%channel : !hal.channel> : i32, i32
  %rank_index = arith.index_cast %rank : i32 to index
  %offset = arith.muli %rank_index, %send_bytes : index
  hal.command_buffer.fill_buffer<%commands : {COMMANDS}> target(%recv : !hal.buffer)[%c0, %recv_bytes]
    pattern(%zero : i8) flags("None")
  util.call @step_barrier() : () -> ()
  util.call @step_copy(%send, %c0, %recv, %offset, %send_bytes)
    : (!hal.buffer, index, !hal.buffer, index, index) -> ()
  {_on_the_channel("all_reduce with sum : ui8", "%recv", "%recv_bytes")}"""


def _on_the_channel(operation: str, source: str, count: str) -> str:
    return (
        f"hal.command_buffer.collective<%commands : {COMMANDS}> channel(%channel : !hal.channel)"
        f" op(<{operation}>) send({source} : !hal.buffer)[%c0, {source}_bytes]"
        f" recv(%recv : !hal.buffer)[%c0, %recv_bytes] count({count})"
    )
