"""Each GPU kernel, at sizes that reach all its forms, against the operator's meaning in torch."""

import platform

import numpy as np
import pytest
import torch

from sharding.compiler.kernels.formula import Formula
from sharding.compiler.kernels.gpu import matmul_launches
from sharding.compiler.kernels.interface import Attending, Whole
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.ir.batch import Rows
from sharding.theta import Quantization
from sharding.theta.formats import FORMATS
from sharding.trace import ops
from sharding.trace.ops.attention import FLAT_ENDS
from tests.gpu.single_kernels import compiled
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
        ("mi300x", BF16, 515, 140, False),
        ("t4", F16, 70, 256, True),
        ("vulkan", BF16, 515, 37, False),
        slow("h100", F16, 640, 128, True),
        slow("h100", BF16, 33, 2053, False),
        slow("h100", F32, 520, 48, False),
        slow("mi300x", F16, 520, 2048, True),
        slow("rx7900xtx", BF16, 50, 40, False),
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


QUICK = [("h100", "int4", 0), ("mi300x", "awq4", 0), ("h100", "gptq4", 5), ("vulkan", "nvfp4", 0)]
EVERY = [(card, kind, 0) for card in ("h100", "vulkan") for kind in FORMATS]


@pytest.mark.parametrize(
    ("card", "kind", "groups"), [*QUICK, *(slow(*it) for it in EVERY if it not in QUICK)]
)
def test_quantized_weights(card, kind, groups):
    by_columns = kind == "mxfp4_blocks"  # it is used transposed
    quantization, shape = Quantization(kind, (32, 1) if by_columns else (1, 32), groups), (96, 160)
    parts, weight = random_parts(quantization, shape)
    weight = weight.T if by_columns else weight

    def linear(kernels, x, *stored):
        return kernels.linear(
            x, WeightParts(dict(zip(parts, stored, strict=True)), shape, quantization, by_columns)
        )

    call = compiled(card, linear, [weight.to(BF16), *parts.values()], ["r"])
    for rows in (2, 37):
        x = torch.randn(rows, weight.shape[1]).to(BF16)
        assert_right(call(x, *parts.values()), x.double() @ weight.double().T, BF16)


@pytest.mark.parametrize(
    ("card", "dtype", "outputs", "transposed", "shared_by"),
    [("h100", BF16, 520, False, 2), ("vulkan", F32, 45, True, 1), slow("mi300x", F16, 516, True, 3)],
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


@pytest.mark.parametrize(("card", "dtype"), [("h100", BF16), slow("mi300x", F32), slow("vulkan", F16)])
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
}
KINDS = {
    "distances and keys ahead": {"distances": True, "ahead": True},
    "plain": {},
    "sinks and a window": {"width": 64, "window": 40, "sinks": True},
    "a soft cap and chunks": {"width": 20, "chunk": 48, "soft_cap": 1.5},
    "ALiBi and narrow values": {"width": 24, "bias": True, "values": (2, 0, 16)},
    "a latent": {"width": 176, "values": (1, 16, 144)},
    "a wide latent": {"width": 576, "values": (1, 0, 512), "distances": True, "ahead": True},
    "an odd width": {"width": 7, "window": 3},
}
QUICK_KINDS = [
    ("h100", BF16, "plain"),
    ("h100", F16, "a soft cap and chunks"),
    ("h100", BF16, "a latent"),
    ("mi300x", BF16, "sinks and a window"),
    ("h100", F16, "distances and keys ahead"),
    ("vulkan", F32, "ALiBi and narrow values"),
    ("cpu", BF16, "a soft cap and chunks"),
    ("amx", BF16, "sinks and a window"),
    ("amx", BF16, "a wide latent"),
]
EVERY_KIND = [
    (*card, kind)
    for card in (("h100", BF16), ("mi300x", F16), ("vulkan", F32), ("cpu", F32), ("amx", BF16))
    for kind in KINDS
]


@pytest.mark.parametrize(
    ("card", "dtype", "kind"),
    [*QUICK_KINDS, *(slow(*it) for it in EVERY_KIND if it not in QUICK_KINDS)],
    indirect=["card"],
)
def test_attention(card, dtype, kind):
    settings = PLAIN | KINDS[kind]
    width, kv_head_of = settings["width"], torch.tensor([1, 0, 1], dtype=torch.int32)
    planes, value_start, value_width = settings["values"] or (2, 0, width)
    numbers = [
        width**-0.5,
        settings["window"],
        settings["chunk"],
        settings["soft_cap"],
        value_start,
        value_width,
    ]
    optional = {"sinks": torch.randn(3) + 2, "bias": torch.randn(3, 304)}
    optional["distances"] = torch.randn(3, 41)[:, torch.arange(-FLAT_ENDS, 41 + FLAT_ENDS).clamp(0, 40)]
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
        queries = torch.randn(1, sum(count) + 2 * padding, 3, width).to(dtype)
        return [
            queries,
            cache,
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
            Attending(*numbers, *used(further)),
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
    ]:
        queries, *others = step(*rows)
        wanted = ops.paged_attention(queries.float(), *others[:6], *numbers, *used(others[6:]))
        assert_right(call(queries, *others), wanted, dtype)


@pytest.mark.parametrize(
    ("card", "dtype", "width", "mask"),
    [
        ("cpu", F32, 20, "b.lk"),
        ("amx", BF16, 64, "b..k"),
        ("h100", BF16, 40, ".hlk"),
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
        wanted = torch.nn.functional.scaled_dot_product_attention(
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
