"""Compiles the modules that `kernels.py` times: with the card's own tiles, and with others."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from scripts.gpu_check import DECODING_ROWS
from scripts.gpu_check.kernels import GROUP, WORK
from sharding.compiler.iree.flags import Machine
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.gpu.projection import Projection
from sharding.compiler.kernels.interface import Attending
from sharding.compiler.kernels.tensor_cores.embedding import Embedded
from sharding.compiler.kernels.tensor_cores.tiles import FAMILIES, AttentionTile, MatmulTile
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.projection import ACTIVATIONS
from sharding.ir.batch import Rows
from sharding.theta import Quantization
from tests.gpu.single_kernels import kernel_compiler, module_of

# A tile for 8 rows, one for 32 and one for a prompt are tried in one module, since no call takes two.
OTHER_MATMULS = [
    (MatmulTile(4, 5, 16, 64, 64), MatmulTile(4, 4, 32, 64, 128), MatmulTile(8, 3, 256, 128, 64)),
    (MatmulTile(4, 3, 16, 128, 128), MatmulTile(4, 3, 64, 128, 64), MatmulTile(4, 4, 128, 128, 64)),
    (MatmulTile(2, 3, 16, 32, 256), MatmulTile(4, 3, 32, 128, 64), MatmulTile(8, 4, 128, 256, 32)),
]
OTHER_ATTENTION = [
    (AttentionTile(4, 2, 16, 128), AttentionTile(8, 2, 128, 128)),
    (AttentionTile(2, 4, 16, 32), AttentionTile(4, 3, 64, 64)),
    (AttentionTile(2, 2, 16, 64), AttentionTile(4, 3, 128, 32)),
]


def _matmul(sizes, kernels, x, *weights):
    activation = ACTIVATIONS.get(sizes.get("activation"))
    return kernels.project(Projection(x, tuple(map(WeightParts.of, weights)), "bf16", activation=activation))


def _int4_matmul(sizes, kernels, x, words, scale):
    shape, quantization = (sizes["outputs"], sizes["inputs"]), Quantization("int4", (1, GROUP))
    return kernels.linear(x, WeightParts({"values": words, "scale": scale}, shape, quantization), "bf16")


def _experts(sizes, kernels, x, chosen, weight):
    return kernels.linear_by_expert(x, chosen, WeightParts.of(weight), 1, "bf16")


def _attention(sizes, kernels, queries, cache, kv_head_of, *rows):
    width, group = sizes["width"], sizes["heads"] // sizes["kv_heads"]
    return kernels.attend(
        queries,
        cache,
        kv_head_of,
        Rows(*rows),
        Attending(width**-0.5, 0, 0, 0.0, 0, width, None, None, group=group),
    )


# With the dynamic sizes of their first arguments.
_OPERATIONS = {
    "matmul": (_matmul, ["r"]),
    "int4_matmul": (_int4_matmul, ["r"]),
    "experts": (_experts, ["r", "r"]),
    "attention": (_attention, [".s", "p", "", "b", "b", "b", "bt"]),
}


def _kernels_of(config: dict, prompt: int) -> dict[str, tuple[str, dict]]:
    """The experts have the proportions of Qwen3-30B-A3B's."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    width = hidden // heads
    return {
        "gate and up": ("matmul", {"inputs": hidden, "outputs": [inner, inner], "activation": "silu"}),
        "attention": ("attention", {"heads": heads, "kv_heads": kv_heads, "width": width, "context": prompt}),
        "down": ("matmul", {"inputs": inner, "outputs": [hidden]}),
        "q, k and v": ("matmul", {"inputs": hidden, "outputs": [hidden, kv_heads * width, kv_heads * width]}),
        "4-bit down": ("int4_matmul", {"inputs": inner, "outputs": hidden}),
        "experts": (
            "experts",
            {"inputs": hidden // 2, "outputs": hidden * 3 // 16, "count": 4 * heads, "chosen": 8},
        ),
    }


def write_kernels(
    folder: Path, machine: Machine, config: dict, prompt: int, others: bool
) -> Iterator[tuple[str, dict]]:
    """The name and the settings of each case."""
    card = Card(machine.record.driver, machine.record.architecture)
    usual = FAMILIES[card.architecture] if machine.triton else None
    (folder / "kernels").mkdir(exist_ok=True)
    for name, (work, sizes) in _kernels_of(config, prompt).items() if usual or not others else ():
        if not others:
            families = {"its own": usual}
        elif work == "attention":
            families = {repr(it): replace(usual, decode=it[0], prefill=it[1]) for it in OTHER_ATTENTION}
        else:
            families = {repr(it): replace(usual, matmuls=it, narrow=it[-1]) for it in OTHER_MATMULS}
        (operation, dynamic), modules = _OPERATIONS[work], {}
        examples = WORK[work](1, **sizes)[0]
        for number, (tiles, family) in enumerate(families.items(), start=others):
            kernels = GpuKernels(card, family and Embedded(card, family, kernel_compiler()))
            modules[tiles] = f"kernels/{name} {number}.vmfb"
            binary, _ = module_of(kernels, machine.record, partial(operation, sizes), examples, dynamic)
            (folder / modules[tiles]).write_bytes(binary)
        rows = [*DECODING_ROWS, *[prompt // 8] * (work != "attention"), prompt]
        yield name, {"driver": card.driver, "work": work, "sizes": sizes, "rows": rows, "modules": modules}
