"""One kernel as a module of its own: its numbers and its time, beside torch's."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import iree.runtime as iree
import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from scripts.gpu_check.timing import PEER, noise, seconds
from sharding.ir.paging import PAGE_SIZE
from sharding.runtime.device.hal import DeviceBinding, Hardware

GROUP = 128  # inputs that share a scale
TOLERANCE = 2**-5  # of the largest result
_CALLS = 16  # in one submission
_PAST_THE_CACHE = 2**28  # bytes; the calls take turns among so many of copies of their arguments

Peer = Callable[..., Sequence[torch.Tensor]]  # from its own arguments to the results
Work = tuple[list[torch.Tensor], Peer, list[torch.Tensor]]  # the module's arguments; the peer with its own


def matmul(rows: int, inputs: int, outputs: list[int], activation: str = "") -> Work:
    x, weights = noise(rows, inputs), [noise(it, inputs, scale=inputs**-0.5) for it in outputs]

    def peer(x: torch.Tensor, joined: torch.Tensor) -> Sequence[torch.Tensor]:
        parts = (x @ joined.T).split(outputs, 1)
        return [functional.silu(parts[0]) * parts[1]] if activation else parts

    return [x, *weights], peer, [x, torch.cat(weights)]


def int4_matmul(rows: int, inputs: int, outputs: int) -> Work:
    """torch multiplies by the expanded weight."""
    x, scale = noise(rows, inputs), noise(outputs, inputs // GROUP, scale=inputs**-0.5)
    words = torch.randint(-(2**31), 2**31 - 1, (outputs, inputs // 8), dtype=torch.int32, device=PEER)
    values = (words[..., None] >> torch.arange(0, 32, 4, device=PEER) & 15).flatten(1) - 8
    return (
        [x, words, scale],
        lambda x, weight: [x @ weight.T],
        [x, values * scale.repeat_interleave(GROUP, 1)],
    )


def experts(rows: int, inputs: int, outputs: int, count: int, chosen: int) -> Work:
    """The experts are chosen evenly, so that torch can multiply them as a batch."""
    used = min(count, rows * chosen)
    x, weight = noise(used, rows * chosen // used, inputs), noise(count, outputs, inputs, scale=inputs**-0.5)
    choices = torch.arange(used, dtype=torch.int32).repeat_interleave(x.shape[1])
    return [x.flatten(0, 1), choices, weight], lambda x, it: [(x @ it.mT).flatten(0, 1)], [x, weight[:used]]


def attention(rows: int, heads: int, kv_heads: int, width: int, context: int) -> Work:
    """So many rows decode at the end of the context; as many as it has tokens are one prompt."""
    batch, tokens = (1, rows) if rows == context else (rows, 1)
    queries, held = noise(batch, heads, tokens, width), noise(2, batch, kv_heads, context, width)
    cache = held.unflatten(3, (-1, PAGE_SIZE)).permute(1, 3, 0, 2, 4, 5).flatten(0, 1)
    numbers = [torch.arange(heads) // (heads // kv_heads), torch.arange(batch)]
    numbers += [torch.full([batch], context - tokens), torch.full([batch], tokens)]
    numbers.append(torch.arange(len(cache)).view(batch, -1))

    def peer(queries: torch.Tensor, held: torch.Tensor) -> Sequence[torch.Tensor]:
        mixed = functional.scaled_dot_product_attention(queries, *held, is_causal=tokens > 1, enable_gqa=True)
        return [mixed.transpose(1, 2).view(1, rows, heads, width)]

    given = [queries.transpose(1, 2).reshape(1, rows, heads, width), cache, *(it.int() for it in numbers)]
    return given, peer, [queries, held]


WORK = {it.__name__: it for it in (matmul, int4_matmul, experts, attention)}


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.cpu().contiguous()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        if tensor.is_floating_point()
        else tensor.numpy()
    )


class Module:
    def __init__(self, path: Path, hardware: Hardware) -> None:
        instance, self._hardware = iree.VmInstance(), hardware
        self._module = iree.VmModule.copy_buffer(instance, path.read_bytes())
        self._context = iree.VmContext(
            instance, [iree.create_hal_module(instance, hardware.device), self._module]
        )

    def _invoke(self, name: str, views: Sequence[object] = ()) -> iree.VmVariantList:
        arguments, results = iree.VmVariantList(len(views)), iree.VmVariantList(1)
        for view in views:
            arguments.push_ref(view)
        self._context.invoke(self._module.lookup_function(name), arguments, results)
        return results

    def measure(self, work: Work) -> dict[str, object]:
        given, peer, peer_given = work
        copies = min(_CALLS, _PAST_THE_CACHE // sum(it.nbytes for it in given) + 1)
        arrays, wanted = (
            list(map(_as_array, given)),
            torch.cat(list(peer(*peer_given)), -1).float().cpu().numpy(),
        )
        uploads = [list(map(self._hardware.upload, arrays)) for _ in range(copies)]
        results = self._invoke("main", uploads[0])
        views = (results.get_as_object(at, iree.HalBufferView) for at in range(results.size))
        got = [self._hardware.peek(it, np.dtype(ml_dtypes.bfloat16)).astype(np.float32) for it in views]
        error = float(np.abs(np.concatenate(got, -1) - wanted).max() / np.abs(wanted).max())
        self._invoke("step_begin")
        for call in range(_CALLS):
            self._invoke("main", uploads[call % copies])
        self._invoke("step_finish")
        own = seconds(lambda: self._invoke("step_repeat")) / _CALLS
        clones = [[it.clone() for it in peer_given] for _ in range(copies)]
        theirs = seconds(lambda: [peer(*clones[call % copies]) for call in range(_CALLS)]) / _CALLS
        return {
            "microseconds": own * 1e6,
            "of_torchs_speed": theirs / own,
            "error": error,
            "is_right": error <= TOLERANCE,
        }


def check(
    folder: Path, driver: str, work: str, sizes: dict, rows: list[int], modules: dict[str, str]
) -> Iterator[dict]:
    """`modules` has a file for each set of tiles."""
    hardware = Hardware(DeviceBinding(driver, ""))
    with hardware.working("the kernel failed"):
        for tiles, name in modules.items():
            module = Module(folder / name, hardware)
            for count in rows:
                yield {"rows": count, **module.measure(WORK[work](count, **sizes)), "tiles": tiles}
            del module  # while the card's context is current
