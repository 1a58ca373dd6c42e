"""Each GPU kernel, at sizes that reach all its forms, against the operator's meaning in torch."""

import platform
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from sharding.compiler.kernels.formula import Formula
from sharding.compiler.kernels.gpu import matmul_launches
from sharding.compiler.kernels.gpu.projection import Projection
from sharding.compiler.kernels.interface import Attending, Whole
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.projection import ACTIVATIONS
from sharding.ir.batch import Rows
from sharding.theta import Quantization
from sharding.theta.formats import FORMATS
from sharding.trace import ops
from sharding.trace.ops.attention import FLAT_ENDS
from tests.gpu.single_kernels import IN_TRITON, compiled
from tests.support.amx import use_amx

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Of the largest value. A result is rounded once, and so are expanded weights and attention's shares.
TOLERANCE = {BF16: 2**-7, F16: 2**-10, F32: 1e-5}


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.matrix, **options)


@pytest.fixture(autouse=True)
def small_card(monkeypatch):
    """So that few rows already get the large tiles."""
    monkeypatch.setattr(matmul_launches, "BUSY", 6)
    torch.manual_seed(0)


@pytest.fixture
def card(request, monkeypatch):
    if request.param != "amx":
        return request.param
    if platform.machine() != "x86_64":
        pytest.skip("AMX is x86's")
    use_amx(monkeypatch)
    return "cpu"


def assert_right(got, wanted, dtype):
    assert got.shape == wanted.shape
    assert (got - wanted.float()).abs().max() <= TOLERANCE[dtype] * wanted.float().abs().max()


@pytest.mark.parametrize(
    ("card", "dtype", "outputs", "inputs", "transposed"),
    [
        ("h100", BF16, 520, 168, False),
        ("a100", F16, 70, 1100, True),
        ("vulkan", BF16, 515, 37, False),
        slow("a100", BF16, 512, 1024, False),
        slow("mi300x", F16, 515, 140, False),
        slow("b200", F16, 520, 1024, True),
        slow("t4", F16, 70, 256, True),
        slow("rtx4090", F16, 640, 128, True),
        slow("h100", BF16, 33, 2053, False),
        slow("h100", F32, 520, 48, False),
        slow("vulkan", F32, 77, 300, True),
    ],
)
def test_projections(card, dtype, outputs, inputs, transposed):
    weight = torch.randn(outputs, inputs).to(dtype)
    stored = weight.T.contiguous() if transposed else weight

    def linear(kernels, x, matrix):
        return kernels.linear(x, WeightParts.of(matrix).transpose() if transposed else WeightParts.of(matrix))

    call = compiled(card, linear, [weight, stored], ["r"])
    for rows in (1, 2, 3, 35, 70, 131):
        x = torch.randn(rows, inputs).to(dtype)
        assert_right(call(x, stored), x.double() @ weight.double().T, dtype)


@pytest.mark.parametrize(
    ("card", "dtype", "outputs", "activation"),
    [
        ("a100", BF16, (72, 24, 130), ""),
        ("mi300x", F16, (40, 40), "silu"),
        slow("h100", BF16, (264, 264), "silu"),
        slow("a100", F16, (264, 264), "gelu"),
        slow("b200", F16, (300, 100, 120), ""),
        slow("h100", F16, (33,), ""),
        slow("t4", F16, (33,), ""),
        slow("t4", F16, (72, 24, 130), ""),
        slow("h100", BF16, (40, 40), "gelu_tanh"),
        slow("vulkan", F32, (40, 40), "gelu_tanh"),
    ],
)
def test_several_weights_with_what_follows_them(card, dtype, outputs, activation):
    """They are deep enough to be split. A single one gets a residual."""
    stored = [(torch.randn(it, 1024) / 32).to(dtype) for it in outputs]
    stored += [torch.randn(it).to(dtype) for it in outputs]

    def project(kernels, x, residual, *tensors):
        weights, biases = tuple(map(WeightParts.of, tensors[: len(outputs)])), tensors[len(outputs) :]
        ending = ACTIVATIONS.get(activation), residual if len(outputs) == 1 else None
        return kernels.project(Projection(x, weights, x.element, biases, *ending))

    call = compiled(card, project, [stored[0], stored[0].T, *stored], ["r", "r"])
    for rows in (1, 3, 20, 131):
        x, residual = torch.randn(rows, 1024).to(dtype), torch.randn(rows, outputs[0]).to(dtype)
        wanted = [
            x.double() @ it.double().T + bias
            for it, bias in zip(stored, stored[len(outputs) :], strict=False)
        ]
        if activation:
            gelu = partial(functional.gelu, approximate="tanh" if activation == "gelu_tanh" else "none")
            wanted = [(functional.silu if activation == "silu" else gelu)(wanted[0]) * wanted[1]]
        wanted = wanted[0] + residual if len(outputs) == 1 else torch.cat(wanted, 1)
        assert_right(call(x, residual, *stored), wanted, dtype)


def random_parts(quantization, shape):
    parts = {}
    for role, part in quantization.format.parts.items():
        size = quantization.stored_shape(role, shape)
        if role == "groups":
            parts |= (
                {role: torch.randint(quantization.groups, size, dtype=torch.int32)}
                if quantization.groups
                else {}
            )
        elif part.numbers == "e8m0":
            parts[role] = torch.randint(125, 129, size, dtype=torch.uint8)
        elif part.numbers in ("e4m3", "e5m2"):
            parts[role] = torch.randn(size).to(getattr(torch, part.dtypes[0]))
        elif role.endswith("scale"):
            parts[role] = torch.rand(size) + 0.5
        else:
            dtype = getattr(torch, part.dtypes[0])
            parts[role] = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, size, dtype=dtype)
    floats = {role: (it.float() if it.is_floating_point() else it).numpy() for role, it in parts.items()}
    expanded = torch.tensor(np.array(quantization.expand(floats, shape)))
    return {role: it.view(torch.int8) if it.itemsize == 1 else it for role, it in parts.items()}, expanded


QUICK = [("h100", "int4", 0), ("a100", "float8_e4m3fn", 0), ("mi300x", "awq4", 0), ("vulkan", "nvfp4", 0)]
EVERY = [(card, kind, 0) for card in ("a100", "h100", "vulkan") for kind in FORMATS]
EVERY += [("h100", "gptq4", 5), ("b200", "nvfp4", 0), ("t4", "gptq4", 5)]


@pytest.mark.parametrize(
    ("card", "kind", "groups"), [*QUICK, *(slow(*it) for it in EVERY if it not in QUICK)]
)
def test_quantized_weights(card, kind, groups):
    by_columns = kind.endswith(("mxfp4_blocks", "_transposed"))  # it is used transposed
    quantization, shape = Quantization(kind, (32, 1) if by_columns else (1, 32), groups), (96, 160)
    parts, weight = random_parts(quantization, shape)
    weight = weight.T if by_columns else weight

    def linear(kernels, x, *stored):
        return kernels.linear(
            x, WeightParts(dict(zip(parts, stored, strict=True)), shape, quantization, by_columns)
        )

    dtype = F16 if card in IN_TRITON else BF16
    call = compiled(card, linear, [weight.to(dtype), *parts.values()], ["r"])
    for rows in (2, 7, 37):
        x = torch.randn(rows, weight.shape[1]).to(dtype)
        assert_right(call(x, *parts.values()), x.double() @ weight.double().T, dtype)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("kind", "block", "groups", "transposed"),
    [
        ("float8_e4m3fn", (128, 128), 0, False),
        ("float8_e4m3fn", (24, 40), 0, True),
        ("int8", (1, 0), 0, True),
        ("int4", (1, 128), 0, False),
        ("awq4", (1, 64), 0, False),
        ("awq4", (1, 64), 0, True),
        ("gptq4", (1, 32), 3, True),
        ("nvfp4", (1, 16), 0, False),
    ],
)
@pytest.mark.parametrize("is_window", [False, True])
def test_quantized_experts_and_the_rows_of_heads(kind, block, groups, transposed, is_window):
    """A window is some of each head's rows of one matrix, and need not start at a word or a block."""
    quantization, stored = Quantization(kind, block, groups), (3 * 536, 512) if is_window else (3, 520, 512)
    parts, weight = random_parts(quantization, stored)
    weight = weight.view(3, 536, 512)[:, 12:532] if is_window else weight
    weight = weight.mT if transposed else weight

    def linear(kernels, x, chosen, *tensors):
        roles, window = dict(zip(parts, tensors, strict=True)), (536, 12) if is_window else None
        return kernels.linear_by_expert(
            x, chosen, WeightParts(roles, (3, 520, 512), quantization, transposed, window), 1
        )

    call = compiled("h100", linear, [weight[0].to(BF16), torch.zeros(1).int(), *parts.values()], ["r", "r"])
    for rows in (9, 130):
        x, chosen = torch.randn(rows, weight.shape[2]).to(BF16), torch.randint(3, (rows,)).int()
        wanted = ops.linear_by_expert(x[:, None].float(), chosen[:, None], weight)[:, 0]
        assert_right(call(x, chosen, *parts.values()), wanted, BF16)


@pytest.mark.parametrize(
    ("card", "dtype", "outputs", "transposed", "shared_by"),
    [("a100", BF16, 520, False, 2), ("vulkan", F32, 45, True, 1), slow("mi300x", F16, 516, True, 3)],
)
def test_experts(card, dtype, outputs, transposed, shared_by):
    weight = torch.randn(6, outputs, 40).to(dtype)
    stored = weight.mT.contiguous() if transposed else weight

    def linear(kernels, x, chosen, matrices):
        parts = WeightParts.of(matrices)
        return kernels.linear_by_expert(x, chosen, parts.transpose() if transposed else parts, shared_by)

    call = compiled(card, linear, [weight[0], torch.zeros(1, dtype=torch.int32), stored], ["r", "c"])
    for rows in (2, 20, 150):
        # Most choose one expert, none the last, and some another rank's.
        chosen = torch.randint(-1, 12, (rows, shared_by), dtype=torch.int32).clamp(max=4)
        x, is_own = torch.randn(rows, 40).to(dtype), chosen.flatten() >= 0
        wanted = ops.linear_by_expert(x[:, None].float(), chosen, weight).flatten(0, 1)
        assert_right(call(x, chosen.flatten(), stored)[is_own], wanted[is_own], dtype)


@pytest.mark.parametrize(
    ("card", "dtype"), [("h100", BF16), slow("mi300x", F16), slow("a100", F32), slow("vulkan", F16)]
)
def test_products_of_activations(card, dtype):
    example = torch.zeros(1, 1, 1, dtype=dtype)
    call = compiled(card, lambda kernels, *sides: kernels.batch_matmul(*sides), [example] * 2, ["bmk", "bkn"])
    for rows, depth, columns in ((1, 1, 1), (35, 131, 37)):
        left, right = torch.randn(3, rows, depth).to(dtype), torch.randn(3, depth, columns).to(dtype)
        assert_right(call(left, right), left.double() @ right.double(), F32)


PLAIN = {
    "distances": False,
    "ahead": False,
    "width": 128,
    "window": 0,
    "chunk": 0,
    "soft_cap": 0.0,
    "values": None,
    "sinks": False,
    "bias": False,
    "kv_head_of": [1, 0, 1],
    "cache": None,
}
KINDS = {
    "distances and keys ahead": {"distances": True, "ahead": True},
    "plain": {},
    "shared heads": {"kv_head_of": [0, 0, 0, 0, 1, 1, 1, 1]},
    "uneven groups and a float8 cache": {
        "width": 96,
        "kv_head_of": [0, 1, 1, 1],
        "cache": torch.float8_e4m3fn,
    },
    "wide heads": {"width": 256, "kv_head_of": [0] * 20 + [1], "window": 270},
    "sinks and a window": {"width": 64, "window": 40, "sinks": True, "kv_head_of": [0, 0, 1]},
    "a soft cap and chunks": {"width": 20, "chunk": 48, "soft_cap": 1.5},
    "ALiBi and narrow values": {"width": 24, "bias": True, "values": (2, 0, 16)},
    "a latent": {"width": 176, "values": (1, 16, 144)},
    "a wide latent": {
        "width": 576,
        "values": (1, 0, 512),
        "distances": True,
        "ahead": True,
        "kv_head_of": [0, 0, 1],
    },
    "an odd width": {"width": 7, "window": 3},
}
QUICK_KINDS = [
    ("h100", BF16, "shared heads"),
    ("a100", F16, "uneven groups and a float8 cache"),
    ("a100", BF16, "a latent"),
    ("mi300x", F16, "sinks and a window"),
    ("vulkan", F32, "ALiBi and narrow values"),
    ("cpu", BF16, "a soft cap and chunks"),
    ("amx", BF16, "sinks and a window"),
    ("amx", BF16, "a wide latent"),
]
EVERY_KIND = [
    (*card, kind)
    for card in (
        ("a100", F16),
        ("h100", BF16),
        ("mi300x", F16),
        ("t4", F16),
        ("vulkan", F32),
        ("cpu", F32),
        ("amx", BF16),
    )
    for kind in KINDS
]


@pytest.mark.parametrize(
    ("card", "dtype", "kind"),
    [*QUICK_KINDS, *(slow(*it) for it in EVERY_KIND if it not in QUICK_KINDS)],
    indirect=["card"],
)
def test_attention(card, dtype, kind):
    settings = PLAIN | KINDS[kind]
    width, kv_head_of = settings["width"], torch.tensor(settings["kv_head_of"], dtype=torch.int32)
    heads = len(kv_head_of)
    group = int(kv_head_of.bincount().max()) if torch.equal(kv_head_of, kv_head_of.sort()[0]) else 0
    planes, value_start, value_width = settings["values"] or (2, 0, width)
    numbers = [
        width**-0.5,
        settings["window"],
        settings["chunk"],
        settings["soft_cap"],
        value_start,
        value_width,
    ]
    optional = {"sinks": torch.randn(heads) + 2, "bias": torch.randn(heads, 304)}
    optional["distances"] = torch.randn(heads, 41)[:, torch.arange(-FLAT_ENDS, 41 + FLAT_ENDS).clamp(0, 40)]
    table = torch.randperm(38, dtype=torch.int32).view(2, 19)

    def step(start, count, padding=0):
        """Whatever the rows do not hold is NaN."""
        cache = torch.full((38, planes, 2, 16, width), torch.nan, dtype=dtype)
        for pages, first, tokens in zip(table, start, count, strict=True):
            held = torch.arange(first + tokens)
            cache[pages[held // 16], :, :, held % 16] = torch.randn(len(held), planes, 2, width).to(dtype)
        offsets = [0, count[0] + padding]
        rows = (torch.tensor(it, dtype=torch.int32) for it in (offsets, start, count))
        last_seen = [
            (first + torch.arange(tokens + padding) // 24 * 24 + 23).clamp(max=first + tokens - 1)
            for first, tokens in zip(start, count, strict=True)
        ]
        queries = torch.randn(1, sum(count) + 2 * padding, heads, width).to(dtype)
        return [
            queries,
            cache.to(settings["cache"] or dtype),
            *rows,
            table,
            kv_head_of,
            *optional.values(),
            torch.cat(last_seen)[None].int(),
        ]

    def used(tensors):
        return [
            tensor if settings[name] else None
            for name, tensor in zip([*optional, "ahead"], tensors, strict=True)
        ]

    def attend(kernels, queries, cache, offsets, start, count, table, kv_head_of, *further):
        return kernels.attend(
            queries,
            cache,
            kv_head_of,
            Rows(offsets, start, count, table),
            Attending(*numbers, *used(further), group=group),
        )

    call = compiled(
        card, attend, step((0, 0), (1, 1)), [".l", "p", "b", "b", "b", "bt", "", "", "", "", ".l"]
    )
    for rows in [
        ((0, 303), (1, 1)),
        ((46, 130), (4, 2)),
        ((0, 3), (5, 1)),
        ((37, 0), (70, 9)),
        ((7, 9), (1, 6), 2),
        ((280, 0), (8, 17), 1),
    ]:
        queries, *others = step(*rows)
        wanted = ops.paged_attention(
            queries.float(), others[0].float(), *others[1:6], *numbers, *used(others[6:])
        )
        assert_right(call(queries, *others), wanted, dtype)


@pytest.mark.parametrize(
    ("card", "dtype", "width", "mask"),
    [
        ("cpu", F32, 20, "b.lk"),
        ("amx", BF16, 64, "b..k"),
        ("h100", BF16, 40, ".hlk"),
        slow("a100", F16, 64, "b.lk"),
        slow("b200", F16, 80, "b..k"),
        slow("mi300x", F16, 7, ""),
        slow("t4", F16, 40, ".hlk"),
        slow("amx", BF16, 32, ".hlk"),
        slow("amx", BF16, 32, "b.lk"),
        slow("cpu", F16, 7, ""),
        slow("vulkan", F32, 7, "b.lk"),
    ],
    indirect=["card"],
)
def test_attention_over_whole_tensors(card, dtype, width, mask):
    """A mask for each head adds to the scores. Any other hides runs of keys, and all from some queries."""

    def inputs(queries, keys):
        tensors = [torch.randn(2, 3, it, width).to(dtype) for it in (queries, keys, keys)]
        shape = [{"b": 2, "h": 3, "l": queries, "k": keys}.get(it, 1) for it in mask]
        if "h" in mask:
            return [
                *tensors,
                torch.randn(shape).to(dtype).where(torch.rand(shape) > 0.3, torch.finfo(dtype).min),
            ]
        seen = (torch.rand(shape) > 0.3) & (torch.arange(keys) // 64 != 1) & (torch.rand(*shape[:3], 1) > 0.1)
        return [*tensors, seen] if mask else tensors

    def attend(kernels, queries, keys, values, mask=None):
        return kernels.attend_to_all(Whole(queries, keys, values, mask, 0.3))

    call = compiled(card, attend, inputs(2, 2), ["b.l", "b.k", "b.k", mask.replace("h", ".")])
    for sizes in ((1, 1), (33, 150), (70, 17)):
        given = inputs(*sizes)
        wanted = functional.scaled_dot_product_attention(
            *(it.float() if it.is_floating_point() else it for it in given), scale=0.3
        )
        assert_right(call(*given), wanted, dtype)


def test_a_nan_as_nvidias_cards_make_it_stays_one_in_bfloat16():
    x = torch.tensor([0x7FFFFFFF, -1, 0x3F800000], dtype=torch.int32).view(F32)
    call = compiled(
        "h100",
        lambda kernels, it: kernels.evaluate(Formula.of(it), it.code.fresh_tensor(it.shape, "bf16")),
        [x],
        [],
    )
    assert call(x).isnan().tolist() == [True, True, False]


def test_static_sizes_leave_some_kernels_unused():
    for rows in (1, 9):
        x, weight = torch.randn(rows, 24), torch.randn(5, 24)
        call = compiled("h100", lambda kernels, x, it: kernels.linear(x, WeightParts.of(it)), [x, weight], [])
        assert_right(call(x, weight), x @ weight.T, F32)
