"""Folders that sentence-transformers wrote, through compiled modules and against that library."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

from tests.server.clients import serving
from tests.support.bundles import export, scratch_folder
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc

TEXTS = ["A Text that is well past the longest sequence, and so is cut short. " * 3, "b", "  The Third "]
PROMPTS = {"query": "Q: ", "passage": "It says: "}
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def amend(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def write_folder(family, make_modules, template=False, **settings):
    folder = scratch_folder()
    base = write_checkpoint(folder / "base", family, tokenizer=True, num_hidden_layers=2)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    tokenizer.save(str(base / "tokenizer.json"))
    if not template:
        (base / "chat_template.jinja").unlink()
    torch.manual_seed(0)
    after = make_modules()
    for parameter in (it for module in after for it in module.parameters() if it.dim() == 1):
        torch.nn.init.uniform_(parameter, 0.5, 1.5)
    transformer = modules.Transformer(str(base), max_seq_length=60)
    model = SentenceTransformer(modules=[transformer, *after], prompts=PROMPTS, device="cpu", **settings)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def assert_as_the_library(bundle, folder, tmp_path, prompt_name=None):
    flags = [f"--weights={folder}", *(f"--prompt={text}" for text in TEXTS)]
    flags += [f"--prompt-name={prompt_name}"] if prompt_name else []
    result = shardc("run", bundle, *flags, "--outputs", tmp_path / "out")
    assert result.exit_code == 0, result.output
    wanted = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt_name=prompt_name)
    np.testing.assert_allclose(load_file(tmp_path / "out")["embeddings"], wanted, atol=1e-4)
    return result


@functools.cache
def encoder():
    """With every way of pooling, and every module that may follow."""
    folder = write_folder(
        "bert",
        lambda: [
            modules.Pooling(48, MODES, include_prompt=False),
            modules.Dense(288, 20),
            modules.Dropout(),
            modules.Dense(20, 12, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
            modules.LayerNorm(12),
            modules.Normalize(),
        ],
        default_prompt_name="query",
        truncate_dim=10,
    )
    return export(folder.parent, "model", parallel={"pipeline": 2}), folder


def test_modules_prompts_and_the_cut_are_the_librarys(tmp_path):
    result = assert_as_the_library(*encoder(), tmp_path)
    assert "prompt 1 is cut to the model's `max_seq_length` of 60" in result.stderr
    assert_as_the_library(*encoder(), tmp_path, "passage")


def test_a_packed_and_upgraded_bundle_keeps_the_settings_and_serves_them(tmp_path):
    bundle, folder = encoder()
    assert shardc("pack", bundle, "-o", tmp_path / "packed").exit_code == 0
    assert shardc("upgrade", tmp_path / "packed", "-o", tmp_path / "upgraded").exit_code == 0
    with serving(tmp_path / "upgraded") as (_, client):
        texts = [*TEXTS, "long " * 100_000]
        found = client.embeddings.create(model="tiny", input=texts, extra_body={"prompt_name": "passage"})
    wanted = SentenceTransformer(str(folder), device="cpu").encode([it[:500] for it in texts], "passage")
    np.testing.assert_allclose([it.embedding for it in found.data], wanted, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_seq_length": 20, "do_lower_case": True},
        {"tokenizer_args": {"model_max_length": 25, "truncation_side": "left"}},
        {"processing_kwargs": {"text": {"max_length": 30, "add_special_tokens": False}}},
    ],
    ids=["older", "tokenizer", "call"],
)
def test_the_transformers_own_settings(tmp_path, settings):
    bundle, original = encoder()
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    assert_as_the_library(bundle, folder, tmp_path)


def test_the_transformer_may_have_a_folder_of_its_own(tmp_path):
    bundle, original = encoder()
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "0_Transformer").mkdir()
    for path in list(folder.glob("*.*")):
        if path.name not in ("modules.json", "config_sentence_transformers.json"):
            path.rename(folder / "0_Transformer" / path.name)
    first, *others = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"path": "0_Transformer"}, *others]))
    assert_as_the_library(bundle, folder, tmp_path)


def test_weights_that_pool_otherwise_do_not_fit(tmp_path):
    bundle, original = encoder()
    folder = shutil.copytree(original, tmp_path / "model")
    amend(folder / "1_Pooling/config.json", include_prompt=True)
    result = shardc("run", bundle, "--weights", folder, "--prompt=a", "--outputs", tmp_path / "out")
    assert (result.exit_code, "are not those that were compiled" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("2_Dense/config.json", {"activation_function": "own.Swish"}, "the activation `own.Swish`"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "option `is_causal`"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "a SparseEncoder"),
        ("2_Dense/model.safetensors", None, "`2_Dense` has no model.safetensors"),
    ],
)
def test_what_is_not_implemented_gives_no_embeddings(tmp_path, file, settings, cause):
    folder = shutil.copytree(encoder()[1], tmp_path / "model")
    amend(folder / file, **settings) if settings else (folder / file).unlink()
    (tmp_path / "plan.yaml").write_text("weights: model")
    result = shardc("plan", tmp_path / "plan.yaml")
    said = " ".join(result.output.split())
    assert (result.exit_code, "leaving out `embeddings`" in said, cause in said) == (0, True, True)


@pytest.mark.sweep
def test_a_decoder_is_pooled_with_and_without_its_chat_template(tmp_path):
    folder = write_folder(
        "qwen3",
        lambda: [modules.Pooling(48, "lasttoken"), modules.Dense(48, 16), modules.Normalize()],
        template=True,
    )
    amend(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    amend(folder / "tokenizer_config.json", padding_side="left")
    bundle = export(folder.parent, "model", parallel={"tensor": 2})
    assert "message" in json.loads((folder / "sentence_bert_config.json").read_text())["modality_config"]
    assert_as_the_library(bundle, folder, tmp_path, "query")
    (folder / "sentence_bert_config.json").unlink()
    assert_as_the_library(bundle, folder, tmp_path, "query")
    assert json.loads(shardc("verify", bundle, "--json", "--reference", "transformers").stdout)["ok"]


def test_layers_are_weighted_also_those_of_gpt2_which_takes_no_token_types(tmp_path):
    folder = write_folder("gpt2", lambda: [modules.WeightedLayerPooling(48, 2, 0), modules.Pooling(48)])
    amend(folder / "config.json", output_hidden_states=True)
    assert_as_the_library(export(folder.parent, "model"), folder, tmp_path)
