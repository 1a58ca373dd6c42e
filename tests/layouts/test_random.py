"""Layouts that are drawn at random, with every kind of placement in one."""

import itertools
import json
import random

import pytest

from sharding.config.load import parse_config
from sharding.config.resolved import resolved_config
from sharding.config.text import as_text
from sharding.plan import make_plan
from sharding.plan.estimates import estimate_speed
from sharding.plan.report.lock import make_lock
from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.plans import plan_of
from tests.support.quantized import write_quantized
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.support.sweeps import swept
from tests.support.tiny_models import write_tiny

SIZES = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 64, "num_key_value_heads": 2}


def drawn(seed, layers=4):
    dice = random.Random(seed)
    ids = iter(dice.sample(range(20), 20))

    def group():
        count = dice.choice([1, 2, 2, 3])
        return {"devices": list(itertools.islice(ids, count)), "shares": dice.choices([1, 1, 2, 5], k=count)}

    cuts = [0, *sorted(dice.sample(range(1, layers), dice.randrange(2))), layers]
    stages = [
        {
            "layers": f"{start}-{stop - 1}",
            **group(),
            "context": dice.random() < 0.7,
            "experts": dice.choice([False, True, group(), group()]),
        }
        for start, stop in itertools.pairwise(cuts)
    ]
    return {"stages": stages, "replicas": dice.choice([1, 2])}


def test_any_plan_has_an_estimate_and_is_rebuilt_from_its_bundles_config(tmp_path):
    weights = write_checkpoint(tmp_path / "model", "mixtral", **SIZES)
    whole = plan_of(weights).devices[0]
    for seed in range(40):
        text = "\n".join(f"{key}: {json.dumps(it)}" for key, it in drawn(seed).items())
        plan = plan_of(weights, f"{text}\nhardware: {{bandwidth: 8Gb/s, compute: 1GFLOP/s, latency: 7us}}")
        assert sum(it.weight_bytes for it in plan.devices) >= whole.weight_bytes
        if all(it.spec.context for it in plan.stages):
            assert sum(it.cache_bytes for it in plan.devices) == whole.cache_bytes
        kept = resolved_config(plan.config, plan.limits, (it.spec for it in plan.stages))
        again = make_plan(parse_config(as_text(json.dumps({**kept, "weights": "."}), weights)), plan.outline)
        assert make_lock(again) == make_lock(plan)
        assert vars(estimate_speed(again)) == pytest.approx(vars(estimate_speed(plan)))


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("quantized", 0),
        *(swept(kind, seed) for kind in ("quantized", "hybrid", "latent") for seed in range(1, 5)),
    ],
)
def test_any_layout_matches_transformers(tmp_path, kind, seed):
    if kind == "quantized":
        source = write_checkpoint(tmp_path / "source", "mixtral", **SIZES)
        weights, reference = write_quantized(source, tmp_path, "fp8-block")
    else:
        weights, settings = tmp_path / "model", {"first_k_dense_replace": 0} if kind == "latent" else {}
        reference = write_tiny(weights, "deepseek_v3" if kind == "latent" else "qwen3_next", **settings)
    bundle = export(tmp_path, weights, **drawn(seed))
    assert_generates_as_transformers(bundle, reference, prompts_of(1, 70, 5, 18, 2))
