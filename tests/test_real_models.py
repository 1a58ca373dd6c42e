"""Published checkpoints, downloaded from the Hugging Face Hub, against transformers."""

import functools
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

from tests.support.bundles import export
from tests.support.checkpoints import reference_hidden_state, reference_model
from tests.support.cli import shardc
from tests.support.running import assert_close, assert_generates_as_transformers, prompts_of, run_forward
from tests.support.sweeps import swept

pytestmark = pytest.mark.hub

CONFIGS = Path(__file__).parents[1] / "configs"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = prompts_of(1, 14, 21, vocabulary=40_000)

reference = functools.lru_cache(1)(reference_model)


def export_shipped(tmp_path, name, *flags):
    result = shardc("export", CONFIGS / name, "-o", tmp_path / "bundle", *flags)
    assert result.exit_code == 0, result.output
    return tmp_path / "bundle"


@pytest.mark.sweep
@pytest.mark.parametrize(("pipeline", "tensor"), [(1, 1), (2, 1), (1, 2), (1, 4)])
def test_smollm2(tmp_path, pipeline, tensor):
    bundle = export(tmp_path, f"hf://{SMOL}", parallel={"pipeline": pipeline, "tensor": tensor})
    assert_generates_as_transformers(bundle, reference(SMOL), PROMPTS)


@pytest.mark.parametrize("name", ["smollm2-pp2-tp3.yaml", swept("smollm2-unequal-stages.yaml")])
def test_shipped_smollm2_configs(tmp_path, name):
    bundle = export_shipped(tmp_path, name)
    assert_generates_as_transformers(bundle, reference(SMOL), PROMPTS[1:])
    result = shardc("run", bundle, "--chat", "--prompt", "What is the capital of France?", "--json")
    assert "Paris" in json.loads(result.stdout)["text"][0]


@pytest.mark.sweep
def test_gpt2(tmp_path):
    bundle = export(tmp_path, "hf://openai-community/gpt2", parallel={"pipeline": 2, "tensor": 2})
    assert_generates_as_transformers(bundle, reference("openai-community/gpt2"), PROMPTS)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", swept("google-bert/bert-base-uncased")]
)
def test_encoders(tmp_path, name):
    bundle = export(tmp_path, f"hf://{name}", parallel={"pipeline": 2, "tensor": 2})
    texts = [
        "Shards stay where they are.",
        "A longer sentence, so that the first one is padded to its length.",
    ]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))
    del inputs["token_type_ids"]
    assert_close(run_forward(bundle, inputs)["last_hidden_state"], reference_hidden_state(name, **inputs))
    if name.startswith("sentence-transformers/"):
        long = " ".join(texts * 20)  # 400 tokens, where the folder's `max_seq_length` is 256
        assert shardc("run", bundle, "--prompt", long, "--outputs", tmp_path / "long").exit_code == 0
        wanted = SentenceTransformer(name, device="cpu").encode([long], convert_to_tensor=True)
        assert_close(load_file(tmp_path / "long")["embeddings"], wanted)


@pytest.mark.sweep
@torch.no_grad()
def test_the_vit_example(tmp_path):
    bundle = export_shipped(tmp_path, "vit/vit-pp2-tp2.yaml", "--allow-code")
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    assert_close(run_forward(bundle, {"pixel_values": images})["logits"], model(images).logits)
