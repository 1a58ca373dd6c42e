"""How rules become each rank's index ranges."""

import random

import pytest

from sharding.errors import InputError
from sharding.plan.coverage import covers
from sharding.theta.placement import Replicated, Split
from tests.support.plans import plan_of, write_smollm2_shape

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


@pytest.fixture
def model(tmp_path):
    """Nine heads of 64 over three KV heads, and an MLP of 1536."""
    return write_smollm2_shape(tmp_path / "model", num_hidden_layers=2)


def stage_of(model, tensor, *rules):
    text = f"parallel: {{tensor: {tensor}}}\nrules:\n" + "".join(f"  {rule}\n" for rule in rules)
    return plan_of(model, text).stages[0]


def placement(stage, name):
    return stage.weights[name if name.endswith("weight") else f"{name}.weight"].sharded.placement


def split(dim, *ranges, unit=1):
    return Split(dim, tuple(((start * unit, stop * unit),) for start, stop in ranges))


def test_query_heads_are_cut_unevenly_and_kv_heads_follow_with_overlap(model):
    stage = stage_of(model, 2)
    assert placement(stage, f"{ATTENTION}.q_proj") == split(0, (0, 5), (5, 9), unit=64)
    assert placement(stage, f"{ATTENTION}.o_proj") == split(1, (0, 5), (5, 9), unit=64)
    assert placement(stage, f"{ATTENTION}.k_proj") == split(0, (0, 2), (1, 3), unit=64)
    assert stage.states["model.layers.0.cache"] == split(2, (0, 2), (1, 3))
    assert placement(stage, "lm_head") == split(0, (0, 24576), (24576, 49152))
    assert placement(stage, "model.norm") == Replicated()


def test_one_device_holds_everything_whole(model):
    stage = stage_of(model, 1)
    assert {placed.sharded.placement for placed in stage.weights.values()} == {Replicated()}
    assert set(stage.states.values()) == {Replicated()}


def test_the_last_matching_rule_wins(model):
    stage = stage_of(model, 2, '"*.mlp.*": {split: 1}', '"*.0.mlp.up_proj.weight": replicate')
    assert placement(stage, f"{MLP}.up_proj") == Replicated()
    assert placement(stage, "model.layers.1.mlp.up_proj") == split(1, (0, 288), (288, 576))
    assert stage.weights[f"{MLP}.up_proj.weight"].rule.at.line == 5


def test_followers_take_up_a_users_split_of_the_same_kind(model):
    stage = stage_of(model, 2, '"*.down_proj.weight": {split: 1, unit: 512}')
    assert placement(stage, f"{MLP}.up_proj") == split(0, (0, 1024), (1024, 1536))


@pytest.mark.parametrize("rule", ["replicate", "{split: 0}", "{split: 1}"])
def test_followers_keep_whole_heads_under_a_users_split_of_another_kind(model, rule):
    stage, default = stage_of(model, 2, f'"*.o_proj.weight": {rule}'), stage_of(model, 2)
    assert placement(stage, f"{ATTENTION}.o_proj") != placement(default, f"{ATTENTION}.o_proj")
    assert placement(stage, f"{ATTENTION}.q_proj") == placement(default, f"{ATTENTION}.q_proj")
    assert stage.states == default.states


def test_the_cache_is_replicated_with_the_whole_of_attention(model):
    assert set(stage_of(model, 2, '"*.self_attn.*": replicate').states.values()) == {Replicated()}


def test_parts_are_split_each_by_itself(model):
    stage = stage_of(model, 2, '"*.q_proj.weight": {split: 0, unit: head_dim, parts: [kv_heads * 64, 384]}')
    assert placement(stage, f"{ATTENTION}.q_proj") == Split(
        0, (((0, 128), (192, 384)), ((128, 192), (384, 576)))
    )


def test_a_rule_on_a_tied_key_reaches_both_uses_and_one_on_the_head_only_that(model):
    both = stage_of(model, 2, "model.embed_tokens.weight: replicate")
    assert placement(both, "lm_head") == placement(both, "model.embed_tokens") == Replicated()
    head = stage_of(model, 2, "lm_head.weight: replicate")
    assert placement(head, "lm_head") != placement(head, "model.embed_tokens")


def test_a_split_into_too_few_pieces_replicates_and_warns(model):
    plan = plan_of(model, 'parallel: {tensor: 4}\nrules: {"*.k_proj.weight": {split: 0, unit: head_dim}}')
    assert placement(plan.stages[0], f"{ATTENTION}.k_proj") == Replicated()
    assert plan.warnings == (
        "replicating `model.layers.*.self_attn.k_proj.weight`: "
        "192 indices in runs of 64 make only 3 pieces for 4 devices",
    )


def test_a_wide_stage_that_splits_nothing_warns(model):
    (warning,) = plan_of(model, 'parallel: {tensor: 2}\nrules: {"*": replicate}').warnings
    assert warning.startswith("no weight of stage 0 is split")


@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize(
    ("rules", "message", "hint"),
    [
        ('"*.mlp.dwon_proj.weight": replicate', "matches no weight", "did you mean `*.mlp.down_proj.weight`"),
        ("down_proj: replicate", "matches no weight", "`model.layers.*.mlp.down_proj.weight`"),
        ("model.layers.2.mlp.up_proj.weight: replicate", "matches no weight", "layers.1.mlp.up_proj.weight"),
        ('"*norm.weight": {split: 1}', "which has no dimension 1", "[576], so it takes `split: 0`"),
        ('"*.up_proj.weight": {split: experts}', "which is no expert's weight", "`split: 0` or `split: 1`"),
        ('"*.up_proj.weight": {split: 0, unit: headdim}', "no size named `headdim`", "`head_dim`?"),
        ('"*.up_proj.weight": {split: 0, parts: 5}', "size 1536, which is not 5 equal parts", "whole"),
        ('"*.up_proj.weight": {split: 0, parts: [hidden, 9]}', "which is not 576 + 9", "whole"),
        ('"*.up_proj.weight": {split: 0, follow: down.weight}', "no key of layer 0 ends so", "down_proj"),
        ('"*.up_proj.weight": {split: 0, follow: weight}', "fits both", "more of the key"),
        ('"*.down_proj.weight": {split: 1, follow: up_proj.weight}, "*.up_proj.weight": '
         "{split: 0, follow: down_proj.weight}", "in a circle", "without `follow`"),
    ],
)  # fmt: skip
def test_a_wrong_rule_is_refused_at_any_width(model, tensor, rules, message, hint):
    with pytest.raises(InputError) as caught:
        plan_of(model, f"parallel: {{tensor: {tensor}}}\nrules: {{{rules}}}")
    assert message in caught.value.message
    assert hint in caught.value.hint
    assert caught.value.at.line == 3


def indices(held, rank, size):
    ranges = held.ranges[rank] if isinstance(held, Split) else [(0, size)]
    return [index for start, stop in ranges for index in range(start, stop)]


@pytest.mark.parametrize("seed", range(25))
def test_each_rank_has_exactly_the_kv_heads_that_its_queries_read(tmp_path, seed):
    generator = random.Random(seed)
    kv_heads, group = generator.randint(1, 5), generator.randint(1, 4)
    heads, width = kv_heads * group, generator.randint(1, kv_heads * group)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 4}
    stage = stage_of(write_smollm2_shape(tmp_path / "model", num_hidden_layers=1, **sizes), width)
    queries = [indices(placement(stage, f"{ATTENTION}.q_proj"), rank, heads * 4) for rank in range(width)]
    assert [index for held in queries for index in held] == list(range(heads * 4))
    assert max(map(len, queries)) - min(map(len, queries)) in (0, 4)
    for rank, held in enumerate(queries):
        needed = sorted({index // 4 // group for index in held})
        assert indices(stage.states["model.layers.0.cache"], rank, kv_heads) == needed
        rows = indices(placement(stage, f"{ATTENTION}.v_proj"), rank, kv_heads * 4)
        assert rows == [head * 4 + offset for head in needed for offset in range(4)]


@pytest.mark.parametrize("seed", range(25))
def test_the_shards_of_any_split_tile_the_weight_on_its_units(model, seed):
    generator = random.Random(seed)
    width, chosen = generator.randint(2, 9), {}
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"):
        chosen[name] = generator.randrange(2), generator.randint(1, 7), generator.choice([1, 2, 3])
    rules = [
        f'"*.{name}.weight": {{split: {d}, unit: {u}, parts: {p}}}' for name, (d, u, p) in chosen.items()
    ]
    stage = stage_of(model, width, *rules)
    for name, (dim, unit, parts) in chosen.items():
        sharded = stage.weights[f"model.layers.0.{name}.weight"].sharded
        size = sharded.shape[dim]
        held = [index for rank in range(width) for index in indices(sharded.placement, rank, size)]
        assert (sharded.placement.dim, sorted(held)) == (dim, list(range(size)))
        starts = [start for ranges in sharded.placement.ranges for start, _ in ranges]
        assert len(starts) == width * parts
        assert all(start % (size // parts) % unit == 0 for start in starts)


@pytest.mark.parametrize(
    ("ranges", "whole"),
    [
        ([(0, 3), (2, 6)], True),
        ([(0, 2), (3, 6)], False),
        ([(1, 3), (3, 6)], False),
        ([(0, 3), (3, 5)], False),
        ([(0, 3), (3, 7)], False),
        ([(0, 6), (6, 6)], False),
    ],
)
def test_the_coverage_check_sees_gaps(ranges, whole):
    assert covers(split(0, *ranges), (6,)) == whole
