"""Checkpoints and modules as people bring them: other keys, spare tensors, ties and least lengths."""

import json
import runpy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.running import assert_close, assert_generates_as_transformers, prompts_of, run_forward
from tests.support.sweeps import swept
from tests.support.tiny_models import write_tiny

NET = """\
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(1, 4, 10, 5), nn.Conv1d(4, 4, 9, 2))
        self.blocks, self.head = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4, bias=False)
        self.head.weight = self.blocks[0].weight
    def forward(self, x, n):
        return {"y": self.head(self.blocks(self.front(x[:, None]).mT)), "q": 1000000007 // n + n // 10}
"""
SHORTEST = 50


def said(result):
    return " ".join(result.stderr.split())


def plan(folder, weights):
    (folder / "plan.yaml").write_text(f"weights: {weights}")
    return shardc("plan", folder / "plan.yaml", "--json")


def add(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """Its keys have a prefix, its tied head is stored with other numbers, and it needs 50 samples."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "net.py").write_text(NET)
    model = runpy.run_path(folder / "net.py")["Net"]({}).requires_grad_(False)
    model.head.weight = torch.nn.Parameter(torch.randn(4, 4), requires_grad=False)
    save_file({f"old.{key}": it for key, it in model.state_dict().items()}, folder / "model.safetensors")
    inputs = {"x": {"shape": ["batch", "context"]}, "n": {"shape": ["batch", 40], "dtype": "int64"}}
    described = {"factory": "net.py:Net", "layers": "blocks", "inputs": inputs, "rename": {"old.*": "*"}}
    return export(folder, "model.safetensors", "--allow-code", model=described), model


@pytest.mark.parametrize("length", [SHORTEST, 59, 60, 333])
def test_an_own_module_is_right_from_its_least_length(own, length):
    bundle, model = own
    inputs = {"x": torch.randn(2, length), "n": torch.randint(1, 2**60, (2, 40))}
    got, wanted = run_forward(bundle, inputs), model(**inputs)
    assert_close(got["y"], wanted["y"])
    assert torch.equal(got["q"], wanted["q"])


def test_a_shorter_input_is_refused(own, tmp_path):
    save_file({"x": torch.ones(1, SHORTEST - 1), "n": torch.ones(1, 40).long()}, tmp_path / "in")
    for command in (["run", own[0], "--outputs", tmp_path / "out"], ["verify", own[0], "--allow-code"]):
        result = shardc(*command, "--inputs", tmp_path / "in")
        assert (result.exit_code, f"must be at least {SHORTEST}" in said(result)) == (2, True)


def test_verify_sees_a_fault_that_only_large_integers_show(own, tmp_path):
    bundle, source = own[0], own[0].with_name("net.py")
    assert shardc("upgrade", bundle, "-o", tmp_path / "again", "--allow-code").exit_code == 0
    assert shardc("verify", tmp_path / "again", "--allow-code").exit_code == 0
    source.write_text(NET.replace("n // 10}", "n // 10 + (n > 2**40)}"))
    try:
        assert shardc("verify", bundle, "--allow-code").exit_code == 1
    finally:
        source.write_text(NET)


def test_verify_reaches_past_a_window_and_takes_real_tokens(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "model", "mistral", sliding_window=40, num_hidden_layers=1)
    bundle = export(tmp_path, checkpoint)
    save_file({"input_ids": torch.tensor(prompts_of(30, 30))}, tmp_path / "short")
    assert shardc("verify", bundle, "--reference", "transformers").exit_code == 0
    # The module of a model whose window is another.
    wider = write_checkpoint(tmp_path / "wider/model", "mistral", sliding_window=70, num_hidden_layers=1)
    other = export(tmp_path / "wider", wider)
    manifest, (module,) = json.loads((bundle / "manifest.json").read_text()), other.glob("*.vmfb")
    manifest["stages"] = json.loads((other / "manifest.json").read_text())["stages"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    (bundle / module.name).write_bytes(module.read_bytes())
    assert shardc("verify", bundle, "--inputs", tmp_path / "short").exit_code == 0
    assert shardc("verify", bundle).exit_code == 1


@pytest.mark.parametrize("model_type", ["llama", "olmo3"])
@pytest.mark.parametrize("key", ["self_attn.q_proj.bias", "self_attn.sinks", "mlp.up_proj.lora_A.weight"])
def test_a_tensor_that_would_change_the_result_is_refused(tmp_path, model_type, key):
    write_tiny(tmp_path / "model", model_type)
    add(tmp_path / "model", {f"model.layers.2.{key}": torch.ones(48)})
    result = plan(tmp_path, "model")
    assert result.exit_code == 2
    assert (
        f"`model.layers.2.{key}`, which would change the result"
        in json.loads(result.stdout)["error"]["message"]
    )


@pytest.mark.parametrize("model_type", ["llama", "olmo3"])
def test_other_spare_tensors_get_one_warning(tmp_path, model_type):
    write_tiny(tmp_path / "model", model_type)
    keys = [f"model.layers.{it}.self_attn.rotary_emb.inv_freq" for it in range(4)]
    add(
        tmp_path / "model",
        {key: torch.ones(4) for key in [*keys, "model.layers.4.eh_proj.weight", "v_head.weight"]},
    )
    (warning,) = json.loads(plan(tmp_path, "model").stdout)["warnings"]
    assert warning.startswith(
        "the model does not read 6 stored tensors: `model.layers.*.self_attn.rotary_emb"
    )


@pytest.mark.parametrize("family", ["mistral", swept("mixtral")])
def test_mistrals_own_layout(tmp_path, family):
    source = write_checkpoint(tmp_path / "source", family)
    config, tensors = transformers.AutoConfig.from_pretrained(source), {}
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    words = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention"}
    words |= {
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp": "feed_forward",
    }
    words |= {"block_sparse_moe": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    for key, tensor in load_file(source / "model.safetensors").items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # undoes transformers' conversion
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for old, new in (words | {f"{it}_proj": f"w{it}" for it in "qkvo"}).items():
            key = key.replace(old, new)
        tensors[key] = tensor.contiguous()
    params = {"dim": config.hidden_size, "n_layers": config.num_hidden_layers, "head_dim": head_dim}
    params |= {"hidden_dim": config.intermediate_size, "n_heads": config.num_attention_heads}
    params |= {"n_kv_heads": config.num_key_value_heads, "norm_eps": config.rms_norm_eps}
    params |= {"vocab_size": config.vocab_size, "rope_theta": config.rope_parameters["rope_theta"]}
    params |= {"sliding_window": config.sliding_window}
    if family == "mixtral":
        params["moe"] = {
            "num_experts": config.num_local_experts,
            "num_experts_per_tok": config.num_experts_per_tok,
        }
    (folder := tmp_path / "native").mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params | {"llama_4_scaling": {"beta": 0.1}}))
    assert "`llama_4_scaling`" in json.loads(plan(tmp_path, "native").stdout)["error"]["message"]
    (folder / "params.json").write_text(json.dumps(params))
    assert_generates_as_transformers(
        export(tmp_path, folder, parallel={"tensor": 2}), source, prompts_of(1, 37)
    )
