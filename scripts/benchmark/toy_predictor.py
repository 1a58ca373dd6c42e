"""A toy GLM with a prediction layer, trained on the letters of Python's own library."""

import sysconfig
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers.modeling_layers import MtpModel

LAYERS, VOCABULARY, SECONDS = 2, 128, 60
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}


def letters() -> torch.Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    return torch.tensor(
        [it for file in files for it in b" ".join(file.read_bytes().split()) if it < VOCABULARY]
    )


def train(folder: Path) -> Path:
    torch.manual_seed(0)
    config = transformers.Glm4MoeConfig(vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **_SIZES)
    model, text = transformers.Glm4MoeForCausalLM(config), letters()
    layer = MtpModel(model, 1)
    for matrix in (it for it in layer.layers.parameters() if it.ndim > 1):
        torch.nn.init.normal_(matrix, std=config.initializer_range)  # its experts would hold stray memory
    optimizer, end = (
        torch.optim.AdamW({*model.parameters(), *layer.parameters()}, 3e-3),
        time.monotonic() + SECONDS,
    )
    while time.monotonic() < end:
        ids = text.unfold(0, 66, 1)[torch.randint(len(text) - 66, (16,))]
        own = model(ids[:, :-2], output_hidden_states=True, use_cache=False)
        further = layer.forward_layer(0, own.hidden_states[-1], torch.arange(1, 65)[None], None, ids[:, 1:-1])
        loss = cross_entropy(own.logits.mT, ids[:, 1:-1]) + cross_entropy(
            model.lm_head(further).mT, ids[:, 2:]
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder, save_original_format=False)
    prefix = f"model.layers.{LAYERS}."
    published = {
        prefix + name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm"): it
        for name, it in layer.layers[0].state_dict().items()
    }
    file = folder / "model.safetensors"
    save_file(load_file(file) | published, file, metadata={"format": "pt"})
    return folder
