"""Fill a copy of tests/released/inputs with checkpoints, bundles and the numbers that those give.

scripts/freeze-release runs this with a released shardc on PATH.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file, save_model

from tests.support.checkpoints import write_checkpoint
from tests.support.several_parts import noise_image, write_seer, write_translator
from tests.support.tiny_models import write_tiny

SIZES = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 24}
GENERATE = ("--tokens", ",".join(map(str, range(5, 24))), "--tokens", "9,8,7", "--max-new-tokens", "4")


def shardc(*arguments: str) -> None:
    subprocess.run(["shardc", *arguments], check=True)


def freeze(name: str, *request: str) -> None:
    shardc("export", f"{name}.yaml", "-o", name)
    shardc("run", name, *request, "--ignore-eos", "--outputs", f"{name}.safetensors")


def freeze_decoders() -> None:
    write_checkpoint("llama", "llama", tie_word_embeddings=True, **SIZES)
    freeze("decoder", *GENERATE)
    shardc("plan", "every-key.yaml", "--lock", "every-key.lock")
    windows = {"num_hidden_layers": 2, "sliding_window": 7, "max_position_embeddings": 512}
    write_checkpoint("mistral", "mistral", **SIZES, **windows)
    freeze("windowed", *GENERATE)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    write_tiny("qwen3_next", "qwen3_next", hidden_size=16, num_experts=3, **layers)
    freeze("hybrid", *GENERATE)


def freeze_models_with_encoders() -> None:
    write_translator("t5", "t5")
    freeze("translator", *GENERATE)
    write_seer("qwen3_vl", "qwen3_vl")
    Path("image.png").write_bytes(noise_image(24, 16))
    freeze("image", "--prompt", "What is it?", "--image", "image.png", "--max-new-tokens", "4")


def freeze_packed() -> None:
    """Its checkpoint is removed, as on a host that was given only the packed bundle."""
    experts = {"num_hidden_layers": 2, "num_local_experts": 3}
    write_checkpoint("mixtral", "mixtral", dtype="bfloat16", tokenizer=True, **SIZES, **experts)
    shardc("export", "packed.yaml", "-o", "unpacked")
    shardc("pack", "unpacked", "-o", "packed")
    for folder in ("mixtral", "unpacked"):
        shutil.rmtree(folder)
    shardc("run", "packed", *GENERATE, "--ignore-eos", "--outputs", "packed.safetensors")


def freeze_own_module() -> None:
    torch.manual_seed(0)
    Path("net").mkdir()
    save_model(runpy.run_path("net.py")["build"]({}), "net/model.safetensors")
    inputs = {"x": torch.randn(2, 5, 8), "keep": torch.rand(2, 5) < 0.7}
    save_file(inputs, "own-inputs.safetensors")
    shardc("export", "own.yaml", "-o", "own", "--allow-code")
    shardc("run", "own", "--inputs", "own-inputs.safetensors", "--outputs", "own.safetensors")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    freeze_decoders()
    freeze_models_with_encoders()
    freeze_packed()
    freeze_own_module()
