"""Finding a model's weights in a checkpoint."""

import fnmatch

import pytest
import torch

from sharding.errors import InputError
from sharding.frontends.builtin.build import build_model
from sharding.frontends.builtin.settings import read_settings
from sharding.frontends.stored_weights import bind_names
from sharding.theta import load_theta
from tests.builtin.eager import assert_matches_transformers
from tests.support.checkpoints import FAMILIES
from tests.support.plans import outline_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def outline_at(folder):
    return outline_of(load_theta(folder))


def refusal_of(folder):
    with pytest.raises(InputError) as refusal:
        outline_at(folder)
    return refusal.value


def renaming(rename):
    return lambda tensors: {rename(key): tensor for key, tensor in tensors.items()}


def without(dropped):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != dropped}


def as_in_the_first_bert(key):
    return "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")


@pytest.mark.parametrize("family", FAMILIES)
def test_outline_describes_the_torch_module(original, family):
    theta = load_theta(original(family))
    settings, outline = read_settings(theta.config), outline_of(theta)
    model = build_model(settings)
    assert {weight.name: weight.tensor.shape for weight in outline.weights} == {
        name: tuple(parameter.shape) for name, parameter in model.named_parameters()
    }
    assert all(parameter.is_meta for parameter in model.parameters())
    assert not any(buffer.is_meta for buffer in model.buffers())
    assert len(model.get_submodule(settings.layers_path)) == outline.layers
    assert len(outline.states) == (outline.layers if settings.kind == "decoder" else 0)
    assert {cache.split.follow for cache in outline.states} <= {weight.name for weight in outline.weights}


@pytest.mark.parametrize("family", FAMILIES)
def test_default_rules_split_every_large_weight(original, family):
    outline = outline_at(original(family))
    small = ("gate.weight", "wpe.weight", "position_embeddings.weight", "token_type_embeddings.weight")
    for weight in outline.weights:
        if len(weight.tensor.shape) > 1 and not weight.name.endswith(small):
            assert any(fnmatch.fnmatch(weight.name, rule.pattern) for rule in outline.rules), weight.name


def test_a_tied_head_is_the_embedding_in_the_last_stage(original):
    weights = {weight.name: weight for weight in outline_at(original("qwen3")).weights}
    assert weights[HEAD].tensor.is_alias_of(weights[EMBEDDING].tensor)
    assert (weights[EMBEDDING].needed_at, weights[HEAD].needed_at) == ((0,), (3,))


def test_experts_are_stacked_in_their_numeric_order(original):
    (weight,) = [w for w in outline_at(original("mixtral")).weights if ".2.mlp.experts.up_proj" in w.name]
    assert weight.stacked
    assert weight.keys == tuple(f"model.layers.2.block_sparse_moe.experts.{i}.w3.weight" for i in range(5))


@pytest.mark.parametrize(
    ("family", "tensors"),
    [
        pytest.param("qwen3", renaming(lambda key: key.removeprefix("model.")), id="no prefix"),
        pytest.param("llama", renaming(lambda key: f"model.{key}"), id="wrapped"),
        pytest.param("gpt2", renaming(lambda key: key.removeprefix("transformer.")), id="first gpt2"),
        pytest.param("bert", renaming(as_in_the_first_bert), id="first bert"),
        pytest.param(
            "qwen3", renaming(lambda key: key.replace(EMBEDDING, HEAD)), id="only the head of a tie"
        ),
        pytest.param("qwen3", lambda old: old | {HEAD: old[EMBEDDING].clone()}, id="tie stored twice"),
        pytest.param("qwen3", lambda old: old | {HEAD: old[EMBEDDING].flip(0)}, id="a head despite the tie"),
        pytest.param("llama", lambda old: old | {HEAD: old[HEAD].half()}, id="mixed dtypes"),
    ],
)
def test_keys_that_transformers_accepts(edited, family, tensors):
    assert_matches_transformers(edited(family, tensors=tensors))


def test_extra_tensors_are_listed(edited):
    extras = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
        "model.position_ids": torch.arange(4),
        "score.weight": torch.ones(2, 72),
    }
    folder = edited("llama", tensors=lambda tensors: tensors | extras)
    assert set(outline_at(folder).unused) == extras.keys()
    assert_matches_transformers(folder)


def test_only_the_text_part_of_gemma3_is_read(original):
    unused = outline_at(original("gemma3")).unused
    assert {key.split(".")[0] for key in unused} == {"vision_tower", "multi_modal_projector"}


@pytest.mark.parametrize(
    ("family", "config", "message", "hint"),
    [
        (
            "llama",
            {"intermediate_size": 64},
            "`model.layers.0.mlp.gate_proj.weight` is stored with shape [70, 72], "
            "but config.json needs [64, 72]",
            "the same model",
        ),
        (
            "mixtral",
            {"intermediate_size": 64},
            "`model.layers.0.block_sparse_moe.experts.0.w1.weight` is stored with shape [68, 48], "
            "but config.json needs [64, 48]",
            "the same model",
        ),
        (
            "llama",
            {"num_hidden_layers": 5},
            "the checkpoint has no `model.layers.4.self_attn.q_proj.weight`, "
            "which config.json needs with shape [72, 72]",
            "config.json gives 5 layers, but the weights have no layer 4",
        ),
        (
            "qwen3",
            {"tie_word_embeddings": False},
            "the checkpoint has no `lm_head.weight`, which config.json needs with shape [101, 48]",
            "`tie_word_embeddings`",
        ),
    ],
    ids=["shape", "expert's shape", "layers", "tie"],
)
def test_config_that_disagrees_with_the_weights(edited, family, config, message, hint):
    refusal = refusal_of(edited(family, config))
    assert refusal.message == message
    assert hint in refusal.hint


@pytest.mark.parametrize(
    ("family", "rename", "key"),
    [
        ("llama", str, "model.norm.weight"),
        ("gpt2", lambda key: key.removeprefix("transformer."), "h.1.ln_1.weight"),
        ("bert", "bert.{}".format, "bert.encoder.layer.2.output.dense.bias"),
        ("gemma3", str, "language_model.model.layers.1.mlp.up_proj.weight"),
        ("mixtral", str, "model.layers.1.block_sparse_moe.experts.0.w2.weight"),
        ("qwen3_moe", str, "model.layers.2.mlp.experts.6.up_proj.weight"),
    ],
)
def test_an_absent_tensor_is_named_as_the_checkpoint_would_name_it(edited, family, rename, key):
    folder = edited(family, tensors=lambda tensors: without(key)(renaming(rename)(tensors)))
    assert refusal_of(folder).message.startswith(f"the checkpoint has no `{key}`,")


def test_an_unknown_prefix_is_pointed_out(edited):
    refusal = refusal_of(edited("llama", tensors=renaming("_orig_mod.{}".format)))
    assert refusal.hint == "it has `_orig_mod.model.embed_tokens.weight`; the prefixes differ"


def test_two_spellings_of_one_weight_are_refused(edited):
    folder = edited("llama", tensors=lambda tensors: tensors | {"norm.weight": torch.ones(72)})
    assert "both `model.norm.weight` and `norm.weight`" in refusal_of(folder).message


@pytest.mark.parametrize("dtype", [torch.int8, torch.float64, torch.float8_e4m3fn], ids=str)
def test_a_dtype_that_cannot_be_computed_with_is_refused(edited, dtype):
    message = refusal_of(edited("llama", tensors=lambda old: old | {HEAD: old[HEAD].to(dtype)})).message
    assert f"`{HEAD}`" in message
    assert str(dtype).removeprefix("torch.") in message


def test_a_bad_setting_points_at_its_line(edited):
    refusal = refusal_of(edited("llama", {"rope_parameters": {"rope_type": "lineer"}}))
    assert refusal.at.text.strip() == '"rope_type": "lineer"'
    assert refusal.hint.startswith("did you mean `linear`?")


def test_an_own_module_binds_by_exact_keys(original):
    theta = load_theta(original("llama"))
    assert bind_names(theta, {HEAD: (101, 72)}) == {HEAD: theta[HEAD]}


@pytest.mark.parametrize(
    ("shapes", "message", "hint"),
    [
        ({EMBEDDING: (48, 101)}, "shape [101, 48], but the module needs [48, 101]", "state-dict"),
        (
            {"norm.weight": (48,)},
            "no `norm.weight`, which the module needs with shape [48]",
            "`model.norm.weight`",
        ),
        ({"model.norms.weight": (48,)}, "no `model.norms.weight`", "did you mean `model.norm.weight`?"),
        ({HEAD: (101, 48)}, "no `lm_head.weight`", ""),
    ],
    ids=["shape", "prefix", "misspelt", "no guessed tie"],
)
def test_an_own_module_that_disagrees_with_the_checkpoint(original, shapes, message, hint):
    with pytest.raises(InputError) as refusal:
        bind_names(load_theta(original("qwen3")), shapes)
    assert message in refusal.value.message
    assert hint in refusal.value.hint
