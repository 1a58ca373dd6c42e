"""Joins the cards of a stage through NCCL or RCCL, so that its collectives do not pass through the host."""

import ctypes
import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import iree.runtime as iree
import numpy as np

from sharding.errors import ShardcError
from sharding.runtime.device.collectives import Exchange
from sharding.runtime.device.hal import Hardware, explained
from sharding.runtime.device.steps import Invoke
from sharding.runtime.device.vendors import VENDORS, Vendor, load

_ID_BYTES = 128
_NOTE_BYTES = 400

_locks: dict[str, threading.Lock] = {}


@contextmanager
def in_turn(cards: Iterable[str]) -> Iterator[None]:
    """Two stages whose collectives reached the same cards in different orders would wait for each other."""
    with ExitStack() as held:
        for card in sorted(set(cards)):
            held.enter_context(_locks.setdefault(card, threading.Lock()))
        yield


def connect(hardware: Hardware, invoke: Invoke | None, exchange: Exchange, rank: int) -> bool:
    """All ranks call it at once, and get the same answer. `invoke` is None for a module that is too old."""
    if hardware.is_cpu:
        return False
    obstacle = _obstacle(hardware, invoke, exchange, rank)
    if obstacle and rank == 0:
        _say_once(f"collectives go through the host, which is slow: {obstacle}")
    return not obstacle


@cache
def _say_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _obstacle(hardware: Hardware, invoke: Invoke | None, exchange: Exchange, rank: int) -> str:
    def of_all(note: str) -> list[str]:
        notes = exchange(np.array(note.encode(), f"S{_NOTE_BYTES}"), np.stack)
        return [each.decode(errors="replace") for each in notes]

    def first(fault: str) -> str:
        return next(filter(None, of_all(fault)), "")

    if not (vendor := VENDORS.get(hardware.driver)):
        return f"{hardware.driver} has nothing like NCCL"
    if not invoke:
        return "the bundle is of an earlier release; `shardc upgrade` compiles it again"
    cards, library = of_all(hardware.card), vendor.collectives
    if len(set(cards)) < len(cards):
        return f"{vendor.collectives_name} needs a card for each of a stage's {len(cards)} ranks"
    if fault := first("" if load(library) else f"{library.names[-1]} was not found"):
        return fault
    if not (name := of_all(_new_id(vendor).hex() if rank == 0 else "")[0]):
        return f"{vendor.collectives_name} could not start; NCCL_DEBUG=WARN shows why"
    id, fault = iree.VmBuffer(_ID_BYTES), ""
    memoryview(id)[:] = bytes.fromhex(name)
    try:
        with explained(f"{vendor.collectives_name} could not join the cards"):
            invoke("step_connect", id, rank, len(cards))
    except ShardcError as error:
        fault = error.message
    if fault := first(fault):
        invoke("step_disconnect")
    return fault


def _new_id(vendor: Vendor) -> bytes:
    id, library = ctypes.create_string_buffer(_ID_BYTES), load(vendor.collectives)
    return id.raw if library and library.ncclGetUniqueId(id) == 0 else b""
