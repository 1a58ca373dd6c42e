"""The kernels of sparse attention, compressed caches and chunked recurrences, against their operators."""

import pytest
import torch

from sharding.compiler.kernels import indexing, recurrent
from sharding.compiler.kernels.chunked_scan import Recurrence
from sharding.compiler.kernels.interface import Indexed, Task
from sharding.ir.batch import Rows
from sharding.trace import ops
from tests.gpu.single_kernels import compiled
from tests.support.running import assert_close
from tests.support.sweeps import swept

cards = pytest.mark.parametrize("card", ["cpu", "vulkan", swept("h100")])
# A first chunk, a row that decodes far in, and a chunk with two tokens of padding.
ROWS = Rows(
    *(torch.tensor(it).int() for it in ([0, 5, 6], [0, 300, 37], [5, 1, 11])),
    torch.arange(60).int().flip(0).view(3, 20),
)
STEP, DYNAMIC_ROWS = 19, ["b", "b", "b", "bt"]


def cache_of(planes, kv_heads, width, group=1):
    """Whatever the rows do not hold is NaN."""
    cache = torch.full((60, planes, kv_heads, -(-16 // group), width), torch.nan)
    for pages, end in zip(ROWS.table, ROWS.start + ROWS.count, strict=True):
        last = torch.arange(end)[group - 1 :: group]
        cache[pages[last // 16], :, :, last % 16 // group] = (
            torch.randint(-3, 4, (len(last), planes, kv_heads, width)) / 2
        )
    return cache


def side_by_side(kernels, tensors):
    """As float32 [1, step, heads, ...], since a module of one operation has one result."""
    widths = [it.shape[-1] for it in tensors]
    result = tensors[0].code.fresh_tensor((*tensors[0].shape[:-1], sum(widths)), "f32")

    def copy(kernel, *at):
        for number, tensor in enumerate(tensors):
            with kernel.code.each(0, widths[number]) as column:
                value = kernel.buffer(tensor)[*at, column]
                kernel.buffer(result)[*at, column + sum(widths[:number])] = (
                    value if value.is_float else value.cast("sitofp", "f32")
                )

    return kernels.for_each(Task("join", result.shape[:-1], copy, [result]))[0]


@cards
@pytest.mark.parametrize(
    ("heads", "is_weighted", "sizes"), [(16, True, (3, 1, 0, 9)), (3, False, (1, 6, 2, 4))]
)
def test_an_indexer_takes_the_first_of_equal_scores(card, heads, is_weighted, sizes):
    torch.manual_seed(0)
    # Small whole numbers make every score exact, and many equal.
    given = [torch.randint(-1, 2, shape).float() for shape in ((1, STEP, 2, heads), (1, STEP, heads))]
    given += [cache_of(1, 1, 2, sizes[0]), *ROWS]

    def choose(kernels, queries, weights, cache, *rows):
        indexer = indexing.Indexer(queries, weights if is_weighted else None, cache, Rows(*rows), *sizes)
        return side_by_side(
            kernels, [indexing.best_keys(kernels, indexer, indexing.score_keys(kernels, indexer))]
        )

    wanted = ops.choose_keys(given[0], given[1] if is_weighted else None, *given[2:], *sizes)
    assert torch.equal(compiled(card, choose, given, [".s", ".s", "p", *DYNAMIC_ROWS])(*given).int(), wanted)


@pytest.mark.parametrize(
    ("card", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        ("vulkan", torch.float32, 1e-5),
        swept("h100", torch.float32, 1e-5),
        *(swept(card, torch.float16, 2**-10) for card in ("a100", "h100", "mi300x")),
    ],
)
@pytest.mark.parametrize(
    ("kv_head_of", "planes", "group", "is_chosen"),
    [([0] * 40, 1, 24, False), ([0, 1, 1, 1, 1, 1], 2, 1, True)],
)
def test_attention_reads_only_the_chosen_keys(card, dtype, tolerance, kv_head_of, planes, group, is_chosen):
    torch.manual_seed(0)
    kv_heads, most = kv_head_of[-1] + 1, kv_head_of.count(kv_head_of[-1])
    positions = torch.cat([ROWS.start[row] + torch.arange(length) for row, length in enumerate((5, 1, 13))])
    chosen = torch.rand(1, STEP, kv_heads, 320).argsort()[..., :70].int()
    chosen[chosen > positions[:, None, None]] = -1
    given = [
        torch.randn(1, STEP, len(kv_head_of), 24).to(dtype),
        cache_of(planes, kv_heads, 24, group).to(dtype),
        *ROWS,
        torch.tensor(kv_head_of).int(),
        chosen,
    ]
    numbers = (group, 0.2, 8, 16)

    def attend(kernels, queries, cache, *others):
        indexed = Indexed(
            queries, cache, Rows(*others[:4]), others[4], others[5] if is_chosen else None, *numbers, most
        )
        return side_by_side(kernels, kernels.attend_to_chosen(indexed))

    got = compiled(card, attend, given, [".s", "p", *DYNAMIC_ROWS, "", ".s"])(*given)
    mixed, log_weight = ops.indexed_attention(
        given[0].float(), *given[1:7], most, chosen if is_chosen else None, *numbers
    )
    assert_close(got[..., :-1], mixed, tolerance)
    torch.testing.assert_close(got[..., -1:], log_weight, atol=1e-4, rtol=1e-5)


@cards
@pytest.mark.parametrize(("shared_heads", "decays", "is_delta"), [(3, 12, True), (1, 1, False)])
def test_a_scan_by_chunks_is_the_scan_by_tokens(card, shared_heads, decays, is_delta):
    torch.manual_seed(0)
    offsets, count = torch.tensor([0, 3, 30]).int(), torch.tensor([3, 27, 8]).int()
    sides = [torch.randn(1, 40, shared_heads, 12) / 4 for _ in range(2)]
    decay = torch.rand(1, 40, 3, decays) ** 4 * (torch.rand(1, 40, 3, decays) < 0.95)
    given = [
        torch.randn(1, 40, 3, 16),
        *sides,
        1 - decay,
        torch.rand(1, 40, 3),
        torch.randn(3, 1, 3, 16, 12),
        offsets,
        count,
    ]
    wanted = ops.scan(*given[:4], given[4] if is_delta else None, *given[5:])
    for number in range(2):

        def scan(kernels, values, queries, keys, decay, beta, memory, offsets, count, number=number):
            rows = Rows(offsets, count, count, count)
            return recurrent.scan(
                kernels, Recurrence(values, queries, keys, decay, beta if is_delta else None, memory, rows)
            )[number]

        assert_close(compiled(card, scan, given, [*[".s"] * 5, "b", "b", "b"])(*given), wanted[number], 1e-5)
