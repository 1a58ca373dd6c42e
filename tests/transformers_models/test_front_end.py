"""Which models go through transformers, and what is refused."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sharding.trace.layer_calls import LayerCalls
from tests.support.bundles import export
from tests.support.cli import shardc
from tests.support.running import assert_close, run_forward
from tests.support.tiny_models import write_tiny


def planned(folder, text=""):
    (folder / "plan.yaml").write_text(f"weights: model\nparallel: {{tensor: 2}}\n{text}")
    return shardc("plan", folder / "plan.yaml", "--json")


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("jetmoe", "`JetMoeTopKGating.forward`: it routes or selects tokens by their values"),
        ("doge", "it computes with the attention mask itself"),
        ("inkling_text", "its attention takes `position_bias`, which is not implemented"),
    ],
)
def test_a_refusal_names_the_cause_and_the_models_line(tmp_path, model_type, cause):
    write_tiny(tmp_path / "model", model_type)
    result = planned(tmp_path)
    error = json.loads(result.stdout)["error"]
    assert result.exit_code == 2
    assert cause in error["message"]
    assert "modeling_" in error["at"]["file"]
    assert error["at"]["line"] > 1
    assert "docs/models.md" in error["hint"]


def test_a_decoder_that_looks_ahead_is_refused(tmp_path):
    write_tiny(tmp_path / "model", "gemma3_text", use_bidirectional_attention=True)
    assert planned(tmp_path, "implementation: transformers").exit_code == 2


def test_builtin_refuses_what_it_lacks(tmp_path):
    write_tiny(tmp_path / "model", "olmo3")
    result = planned(tmp_path, "implementation: builtin")
    assert result.exit_code == 2
    assert "olmo3" in result.stdout


def test_code_beside_the_weights_is_never_run(tmp_path):
    write_tiny(tmp_path / "model", "olmo3")
    (tmp_path / "model/custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path / "model", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    assert planned(tmp_path).exit_code == 0
    edit_config(tmp_path / "model", model_type="custom")
    assert planned(tmp_path).exit_code == 2
    assert not (tmp_path / "ran").exists()


def test_a_second_plan_and_a_run_import_no_modelling_code(tmp_path):
    write_tiny(tmp_path / "model", "olmo3", num_hidden_layers=1, layer_types=["full_attention"])
    bundle = export(tmp_path, "model")
    code = (
        "import sys; from shardc_cli.main import main\n"
        "try: main()\n"
        "finally: assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    for command in (["plan", tmp_path / "plan.yaml"], ["run", bundle, "--tokens", "3,4"]):
        done = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    edit_config(tmp_path / "model", rms_norm_eps=0.5)
    refused = shardc("run", bundle, "--tokens", "3,4")
    assert refused.exit_code == 2
    assert "rms_norm_eps" in refused.stderr


def test_a_missing_expert_is_named(tmp_path):
    write_tiny(tmp_path / "model", "glm4_moe")
    tensors = load_file(tmp_path / "model/model.safetensors")
    del tensors["model.layers.2.mlp.experts.3.up_proj.weight"]
    save_file(tensors, tmp_path / "model/model.safetensors")
    result = planned(tmp_path)
    assert result.exit_code == 2
    assert "layers.2.mlp.experts" in result.stdout


def test_plan_says_which_big_weights_every_rank_holds(tmp_path):
    write_tiny(tmp_path / "model", "opt", max_position_embeddings=20_000)
    (warning,) = json.loads(planned(tmp_path).stdout)["warnings"]
    assert warning.startswith("replicating `model.decoder.embed_positions.weight`")


@pytest.mark.sweep
@torch.no_grad()
def test_a_reward_model_scores_each_rows_last_token(tmp_path):
    model = write_tiny(
        tmp_path / "model",
        "llama",
        transformers.AutoModelForSequenceClassification,
        num_labels=1,
        pad_token_id=0,
    )
    bundle = export(tmp_path, "model", parallel={"pipeline": 2, "tensor": 2})
    ids = torch.tensor([[5, 6, 7, 8, 9], [9, 8, 7, 0, 0]])
    inputs = {"input_ids": ids.int(), "attention_mask": (ids != 0).int()}
    assert_close(run_forward(bundle, inputs)["logits"], model(**inputs).logits)


def test_a_rule_for_bert_may_leave_the_prefix_out(tmp_path):
    """Such a rule matched while BERT was exported without its head."""
    write_tiny(tmp_path / "model", "bert", transformers.AutoModelForTokenClassification)
    result = planned(tmp_path, "rules: {'encoder.layer.*.intermediate.dense.weight': {split: 1}}")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("model_type", ["olmoe", "olmo2", "qwen3_next"])
def test_more_layers_of_the_same_kinds_take_no_more_tracing(tmp_path, monkeypatch, model_type):
    traced, trace, counts = [], LayerCalls._trace, []
    monkeypatch.setattr(LayerCalls, "_trace", lambda *given: traced.append(1) or trace(*given))
    for layers in (4, 8):
        kinds = ["linear_attention", "full_attention"] * (layers // 2)
        settings = {"layer_types": kinds} if model_type == "qwen3_next" else {}
        write_tiny(tmp_path / f"{layers}/model", model_type, num_hidden_layers=layers, **settings)
        assert planned(tmp_path / str(layers)).exit_code == 0
        counts.append(len(traced) - sum(counts))
    assert 0 < counts[0] == counts[1]
