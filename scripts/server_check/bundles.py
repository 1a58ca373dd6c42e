"""Models with real tokenizers and limits but tiny random weights, so that the server's own cost shows."""

import json
import shutil
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download

from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.several_parts import write_seer

CONTEXT, VOCABULARY = 131_072, 49_152


def _copy(repository: str, names: str, folder: Path) -> None:
    for name in names.split():
        shutil.copyfile(hf_hub_download(repository, name), folder / name)


def _decoder(folder: Path) -> dict:
    write_checkpoint(folder, "llama", vocab_size=VOCABULARY, max_position_embeddings=CONTEXT)
    _copy("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json tokenizer_config.json", folder)
    return {"limits": {"batch": 8, "context": CONTEXT, "tokens": 2 * CONTEXT}}


def _encoder(folder: Path) -> dict:
    write_checkpoint(folder, "bert", vocab_size=30_522, hidden_size=768, max_position_embeddings=512)
    names = "tokenizer.json tokenizer_config.json modules.json"
    _copy("sentence-transformers/all-MiniLM-L6-v2", names, folder)
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 768, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return {"limits": {"batch": 8, "context": 512}}


def _vision(folder: Path) -> dict:
    write_seer(folder, "llava")
    return {"inputs": ["text", "image"], "limits": {"batch": 8, "context": 2048}}


def _speech(folder: Path) -> dict:
    source = "openai/whisper-tiny"
    sizes = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64}
    config = transformers.AutoConfig.from_pretrained(source, **sizes, decoder_ffn_dim=64)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    _copy(source, "tokenizer.json tokenizer_config.json preprocessor_config.json", folder)
    # Two tokens close no segment, so each window is heard once.
    transformers.GenerationConfig.from_pretrained(source, max_new_tokens=2).save_pretrained(folder)
    return {"limits": {"batch": 4}}


_WRITERS = {"decoder": _decoder, "encoder": _encoder, "vision": _vision, "speech": _speech}


def bundle_of(model: str, work: Path) -> Path:
    folder = work / model
    if not (folder / "bundle").exists():
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "checkpoint").mkdir(parents=True)
        export(folder, "checkpoint", **_WRITERS[model](folder / "checkpoint"))
    return folder / "bundle"
