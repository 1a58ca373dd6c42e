"""Published checkpoints of types and heads that are not built in, on 2 x 2 devices, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.bundles import export
from tests.support.cli import shardc
from tests.support.running import assert_close, assert_generates_as_transformers, prompts_of, run_forward
from tests.support.sweeps import swept

pytestmark = pytest.mark.hub
TEXTS = ["Ada Lovelace lived in London.", "A longer sentence, so that the first one is padded to its length."]


def exported(folder, name):
    """With the model as transformers loads it."""
    bundle = export(folder, f"hf://{name}", parallel={"pipeline": 2, "tensor": 2})
    stages = json.loads((bundle / "manifest.json").read_text())["stages"]
    assert all("comm.all_reduce" in stage["imports"] for stage in stages) != ("resnet" in name)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    return bundle, kind.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)


def encoded(bundle):
    prompts = [word for text in TEXTS for word in ("--prompt", text)]
    result = shardc("run", bundle, *prompts, "--outputs", bundle.with_name("out.safetensors"))
    assert result.exit_code == 0, result.output
    return load_file(bundle.with_name("out.safetensors"))


def tokenized(name):
    return transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")


@pytest.mark.sweep
def test_pythia(tmp_path):
    assert_generates_as_transformers(
        *exported(tmp_path, "EleutherAI/pythia-70m"), prompts_of(1, 14, 21, vocabulary=40_000)
    )


@pytest.mark.parametrize(
    ("name", "results"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", ["logits"]),
        swept("dslim/bert-base-NER", ["logits"]),
        swept("distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["logits"]),
        swept("distilbert/distilbert-base-cased-distilled-squad", ["start_logits", "end_logits"]),
        swept("FacebookAI/roberta-base", ["logits"]),
    ],
)
def test_a_text_encoder_keeps_its_head(tmp_path, name, results):
    bundle, model = exported(tmp_path, name)
    got, wanted = encoded(bundle), model(**tokenized(name), output_hidden_states=True)
    assert got.keys() == {"last_hidden_state", *results}
    assert_close(got["last_hidden_state"], wanted.hidden_states[-1])
    for result in results:
        assert_close(got[result], wanted[result])


@pytest.mark.parametrize(
    "name", [swept("sentence-transformers/all-mpnet-base-v2"), "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_a_sentence_transformer_gives_its_embeddings(tmp_path, name):
    bundle, inputs = export(tmp_path, f"hf://{name}", parallel={"pipeline": 2, "tensor": 2}), tokenized(name)
    hidden = transformers.AutoModel.from_pretrained(name).eval()(**inputs).last_hidden_state.detach()
    means = torch.stack(
        [row[kept.bool()].mean(0) for row, kept in zip(hidden, inputs["attention_mask"], strict=True)]
    )
    assert_close(encoded(bundle)["embeddings"], torch.nn.functional.normalize(means))
    assert shardc("verify", bundle).exit_code == 0


@pytest.mark.parametrize(
    ("name", "given", "shape", "result"),
    [
        swept("google/vit-base-patch16-224", "pixel_values", (2, 3, 224, 224), "logits"),
        swept("facebook/dinov2-small", "pixel_values", (2, 3, 224, 224), "last_hidden_state"),
        swept("microsoft/resnet-50", "pixel_values", (2, 3, 224, 224), "logits"),
        swept("facebook/wav2vec2-base-960h", "input_values", (2, 12_345), "logits"),
    ],
)
def test_images_and_sound(tmp_path, name, given, shape, result):
    bundle, model = exported(tmp_path, name)
    inputs = {given: torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    assert_close(run_forward(bundle, inputs)[result], model(**inputs)[result])


ARTICLE = (
    "The old mill on the river was sold on Monday to a group of farmers, who plan to grind wheat there. "
    "It had stood empty for forty years. The council gave a grant to repair the wheel and the roof, and the "
    "first flour is expected next autumn. A museum and a small bakery will open in the same building."
)


@pytest.mark.parametrize(
    "name", [*map(swept, ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"])]
)
def test_an_encoder_decoder_gives_transformers_tokens_and_beams(tmp_path, name):
    bundle, model = exported(tmp_path, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"summarize: {ARTICLE}", f"translate English to German: {TEXTS[0]}"]
    for beams in (1, 4):
        flags = ["--max-new-tokens=70", f"--beams={beams}", "--json"]
        result = shardc("run", bundle, *(f"--prompt={it}" for it in prompts), *flags)
        settings = {"max_new_tokens": 70, "num_beams": beams}
        wanted = [model.generate(**tokenizer(it, return_tensors="pt"), **settings)[0, 1:] for it in prompts]
        assert json.loads(result.stdout)["tokens"] == [it.tolist() for it in wanted]
        assert json.loads(result.stdout)["text"] == tokenizer.batch_decode(wanted, skip_special_tokens=True)
