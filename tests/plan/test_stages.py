"""Where the layers are cut, and how many bytes each device gets."""

import itertools
import random

import pytest

from sharding.errors import CheckError, InputError
from sharding.plan import check_budget
from sharding.plan.cuts import cut_layers, fewest_stages
from tests.support.plans import plan_of, write_smollm2_shape

EMBEDDING, NORM = 49152 * 576 * 2, 576 * 2
LAYER = (2 * 576 + 2 * 192 + 3 * 1536) * 576 * 2 + 2 * NORM
HEAD_CACHE = 4 * 2048 * 2 * 64 * 4


@pytest.fixture
def model(tmp_path):
    return write_smollm2_shape(tmp_path / "model")


def all_cuts(layers, stages):
    for edges in itertools.combinations(range(1, layers), stages - 1):
        yield [range(start, stop) for start, stop in itertools.pairwise([0, *edges, layers])]


def test_tied_weights_count_once_on_each_device_that_needs_them(model):
    (alone,) = plan_of(model).devices
    assert (alone.weight_bytes, alone.cache_bytes) == (EMBEDDING + 30 * LAYER + NORM, 30 * 3 * HEAD_CACHE)
    plan = plan_of(model, "parallel: {pipeline: 2}")
    assert [device.weight_bytes for device in plan.devices] == [EMBEDDING + 15 * LAYER + n for n in (0, NORM)]
    embedding = plan.stages[0].weights["model.embed_tokens.weight"].sharded
    assert plan.stages[1].weights["lm_head.weight"].sharded.is_alias_of(embedding)


def test_a_devices_bytes_are_those_of_its_shards(model):
    plan = plan_of(
        model, "parallel: {pipeline: 3, tensor: 4}\ndtype: float16\nlimits: {batch: 3, context: 17}"
    )
    assert [(device.id, device.stage, device.rank) for device in plan.devices] == [
        (number, *divmod(number, 4)) for number in range(12)
    ]
    for device in plan.devices:
        stage = plan.stages[device.stage]
        assert device.weight_bytes == sum(
            it.sharded.shards[device.rank].nbytes for it in stage.weights.values()
        )
        heads = [1, 1, 2, 1][device.rank]
        assert device.cache_bytes == len(stage.layers) * heads * (3 * 32) * 2 * 64 * 2  # two pages a row


def test_the_cut_counts_embedding_head_and_cache(model):
    def lengths(limits):
        return [len(stage.layers) for stage in plan_of(model, f"parallel: {{pipeline: 3}}\n{limits}").stages]

    assert lengths("limits: {batch: 1, context: 16}") == [8, 15, 7]  # the embedding weighs 8 layers
    assert lengths("limits: {batch: 64, context: 8192}") == [10, 10, 10]


@pytest.mark.parametrize("seed", range(60))
def test_the_cut_is_as_good_as_brute_force(seed):
    generator = random.Random(seed)
    sizes = [generator.choice([1, 5, 5, 40]) for _ in range(generator.randint(1, 9))]
    budgets = [generator.choice([10, 20, 75]) for _ in range(generator.randint(1, len(sizes)))]
    loads = [list(itertools.accumulate(sizes[first:])) for first in range(len(sizes))]

    def worst(cut, budgets):
        return max(
            sum(sizes[n] for n in layers) / budget for layers, budget in zip(cut, budgets, strict=True)
        )

    cut, possible = cut_layers(loads, budgets), list(all_cuts(len(sizes), len(budgets)))
    assert cut in possible
    assert worst(cut, budgets) == min(worst(other, budgets) for other in possible)
    counts = range(1, len(sizes) + 1)
    fitting = [n for n in counts if any(worst(cut, budgets[:1] * n) <= 1 for cut in all_cuts(len(sizes), n))]
    assert fewest_stages(loads, budgets[0]) == min(fitting, default=None)


def test_stages_may_differ_and_keep_their_device_numbers(model):
    plan = plan_of(
        model,
        "memory: 1GB\nstages:\n- {layers: 0-28, devices: [2, 0]}\n- {layers: 29, devices: [1], memory: 2GB}",
    )
    assert [(it.id, it.stage, it.rank, it.memory) for it in plan.devices] == [
        (0, 0, 1, 10**9),
        (1, 1, 0, 2 * 10**9),
        (2, 0, 0, 10**9),
    ]
    assert plan.stages[0].weights["model.embed_tokens.weight"].sharded.devices == (2, 0)


def test_the_default_context_is_at_most_the_models_own(tmp_path):
    short = write_smollm2_shape(tmp_path / "model", max_position_embeddings=100)
    assert plan_of(short).limits == {"batch": 4, "context": 100}


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("parallel: {tensor: 10}", "more than the model's 9 attention heads", "the most that works is 9"),
        ("parallel: {pipeline: 31}", "more than the model's 30 layers", "`pipeline: 30`"),
        ("parallel: {experts: true}", "this llama model has no experts", "remove it"),
        ("limits: {context: 8193}", "more than the model's own, 8192", "`context: 8192`"),
        ("stages: [{layers: 0-27, devices: [0]}]", "layers 28-29 are in no stage", "numbered 0-29"),
        ("stages: [{layers: 0-30, devices: [0]}]", "layer 30 is not in the model", "numbered 0-29"),
        (f"stages: [{{layers: 0-29, devices: {list(range(10))}}}]", "9 attention heads", "works is 9"),
    ],
)
def test_what_the_model_cannot_do_is_refused(model, text, message, hint):
    with pytest.raises(InputError) as caught:
        plan_of(model, text)
    assert message in caught.value.message
    assert hint in caught.value.hint
    assert caught.value.at.line == 2


def test_the_budget_holds_to_the_byte(model):
    total = plan_of(model).devices[0].total_bytes
    check_budget(plan_of(model, f"memory: {total}"))
    with pytest.raises(CheckError, match="device 0 is 1 B over its budget") as caught:
        check_budget(plan_of(model, f"memory: {total - 1}"))
    assert caught.value.at.line == 2
