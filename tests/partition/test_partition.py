"""Whatever the rules and the cuts, the ranks together compute what the whole model does."""

import functools
import itertools
import random

import pytest
import torch
import yaml

from sharding.export.prepare import prepare
from tests.support.bundles import scratch_folder
from tests.support.checkpoints import DECODERS, reference_hidden_state, reference_logits, write_checkpoint
from tests.support.interpreter import run_plan
from tests.support.own import own_inputs, own_outputs, write_own
from tests.support.random_layouts import random_layout
from tests.support.running import assert_close, prompts_of
from tests.support.stepping import flat_tensors

TOKENS = torch.tensor(prompts_of(18, 18), dtype=torch.int32)
COUNT = torch.tensor([18, 5], dtype=torch.int32)
SIZES = {"batch": 2, "step": 23, "outputs": 2, "context": 18, "table": 2, "pages": 4}


def prepared_with(folder, **config):
    (folder / "plan.yaml").write_text(yaml.safe_dump({"weights": ".", **config}, sort_keys=False))
    return prepare(folder / "plan.yaml", allow_code=True)


@functools.cache
def traceable(family):
    """A checkpoint, its trace, inputs for it and what transformers makes of them."""
    folder = write_checkpoint(scratch_folder(), family)
    traced = prepared_with(folder).front_end.graph
    if family == "bert":
        mask = (torch.arange(18) < COUNT[:, None]).int()
        inputs = {"input_ids": TOKENS, "attention_mask": mask, "token_type_ids": TOKENS % 2}
        return folder, traced, inputs, reference_hidden_state(folder, **inputs)
    inputs = flat_tensors(TOKENS, [0, 0], COUNT, [[3, 1], [0, 2]], wanted=[17, 22])
    return folder, traced, inputs, reference_logits(folder, TOKENS)[[0, 1], COUNT - 1]


@pytest.mark.parametrize("family", [*DECODERS, "bert"])
def test_default_rules_never_gather(family):
    folder, traced, inputs, wanted = traceable(family)
    for tensor, experts in itertools.product([2, 3, 4, 5], {False, family in ("mixtral", "qwen3_moe")}):
        plan = prepared_with(folder, parallel={"pipeline": 2, "tensor": tensor, "experts": experts}).plan
        outputs, gathers = run_plan(plan, traced, inputs, SIZES)
        assert_close(*outputs.values(), wanted, 1e-4)
        assert not gathers


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gpt2", "qwen3_moe", "bert"])
def test_random_rules_and_cuts_give_the_unsharded_numbers(family):
    folder, traced, inputs, wanted = traceable(family)
    theta, gathered = prepared_with(folder).theta, 0
    for seed in range(12):
        plan = prepared_with(folder, **random_layout(theta, 4, random.Random(seed))).plan
        outputs, gathers = run_plan(plan, traced, inputs, SIZES)
        assert_close(*outputs.values(), wanted, 1e-4)
        gathered += bool(gathers)
    assert gathered


@pytest.mark.parametrize(("name", "layers"), [("Skips", 4), ("Mutating", 4), ("Library", 2)])
def test_random_rules_and_cuts_of_own_modules(tmp_path, name, layers):
    model, config = write_own(tmp_path, name)
    inputs = own_inputs(name, 2, 18)
    wanted, theta = own_outputs(model, inputs), prepared_with(tmp_path, **config).theta
    for seed in range(3):
        prepared = prepared_with(tmp_path, **config, **random_layout(theta, layers, random.Random(seed)))
        outputs, _ = run_plan(prepared.plan, prepared.front_end.graph, inputs, SIZES)
        for key in wanted:
            assert_close(outputs[key], wanted[key], 1e-4)
