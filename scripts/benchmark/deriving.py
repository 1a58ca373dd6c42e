"""`quantize` and adapters: what they cost in quality, speed, time and memory."""

import json
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from sharding import load_theta
from sharding.bundle import open_bundle
from sharding.bundle.weights import tensor_of
from sharding.frontends.fit import open_weights
from sharding.verify.quantization_cost import SAMPLE

from . import checkpoints, peers
from .measuring import Figure, execute, in_turns
from .rows import NEW_TOKENS, PROMPT_TOKENS, Row, decode, memory, prefill
from .workbench import SHARDC, Export, Workbench

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
ROW_TOKENS = 512
RANK = 16
_TOPICS = ("execmodel", "objects", "debugger")  # of Python's manual
_IN_BFLOAT16 = {"dtype": "bfloat16"}


def real_text(checkpoint: Path) -> np.ndarray:
    """Rows of tokens: chapters of Python's manual, and mixed prose before the licence."""
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    texts = [*(topics[it] for it in _TOPICS), SAMPLE + Path("LICENSE").read_text()]
    rows = (tokenizer.encode(" ".join(text.split())).ids[:ROW_TOKENS] for text in texts)
    return np.array([row for row in rows if len(row) == ROW_TOKENS])


def _q4_0_divergence(checkpoint: Path, tokens: np.ndarray, folder: Path) -> float:
    """Of its weights alone. llama.cpp also rounds the activations, which would add to it."""
    import torch
    import transformers

    script = Path(__file__).with_name("as_q4_0.py")
    execute(
        peers.environment("gguf", peers.GGUF) / "python", script, checkpoint, folder / "model.safetensors"
    )
    shutil.copy(checkpoint / "config.json", folder)
    transformers.logging.disable_progress_bar()
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    models, divergences = [load(checkpoint), load(folder)], []
    with torch.no_grad():
        for row in torch.from_numpy(tokens):
            p, q = (it(row[None]).logits.log_softmax(-1) for it in models)
            divergences.append(float((p.exp() * (p - q)).sum(-1).mean()))
    return float(np.mean(divergences))


def _weight_bytes(export: Export) -> int:
    return sum(device["weight_bytes"] for device in json.loads(export.plan().stdout)["devices"])


def divergence(bench: Workbench) -> Iterator[Row]:
    for size, name in MODELS.items():
        checkpoint, inputs = checkpoints.smollm2(name), bench.new_folder() / "inputs.safetensors"
        save_file({"input_ids": (tokens := real_text(checkpoint))}, inputs)
        peer = Figure([1000 * _q4_0_divergence(checkpoint, tokens, bench.new_folder())], "millinats")
        whole = Figure([_weight_bytes(bench.export(checkpoint)) / 1e6], "MB")
        for format, share in (("int4", 0.38), ("int8", 0.56)):
            export = bench.export(checkpoint, settings={"quantize": format})
            export.again()
            verdict = execute(SHARDC, "verify", export.folder / "bundle", "--inputs", inputs, "--json")
            own = Figure([1000 * json.loads(verdict.stdout)["quantization"]["kl_divergence"]], "millinats")
            what = f"{size} `{format}`: KL divergence over {tokens.size:,} tokens"
            if format == "int4":
                yield Row(f"{what}, against Q4_0's", own, peer, at_most=0.9)
            else:
                yield Row(what, own, at_most=10)
            held = Figure([_weight_bytes(export) / 1e6], "MB")
            yield Row(f"{size} `{format}`: weights, against bfloat16", held, whole, at_most=share)


def _stored_as(export: Export, folder: Path) -> Path:
    """A compressed-tensors checkpoint of the weights that a bundle derives."""
    export.again()
    theta = open_weights(open_bundle(export.folder / "bundle"), None)
    tensors, groups = {key: it.read() for key, it in theta.items() if key not in theta.quantized}, {}
    for key, weight in theta.quantized.items():
        is_packed = weight.quantization.kind == "int4"
        endings = {"values": "_packed" if is_packed else "", "scale": "_scale", "zero_point": "_zero_point"}
        tensors |= {key + endings[role]: part.read() for role, part in weight.parts().items()}
        groups[weight.quantization.kind] = {
            "targets": ["Linear"],
            "format": "pack-quantized" if is_packed else "int-quantized",
            "weights": {
                "num_bits": 4 if is_packed else 8,
                "symmetric": not is_packed,
                "strategy": "group",
                "group_size": weight.quantization.block[1],
            },
        }
    scheme = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    (folder / "config.json").write_text(json.dumps(theta.config | {"quantization_config": scheme}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def derived_speed(bench: Workbench) -> Iterator[Row]:
    prompt = bench.prompt(PROMPT_TOKENS)
    for format in ("int4", "int8"):
        derived = bench.export(settings=_IN_BFLOAT16 | {"quantize": format})
        stored = bench.export(_stored_as(derived, bench.new_folder()), settings=_IN_BFLOAT16)
        runs = in_turns(
            bench.repeats, *(partial(it.generate, prompt, NEW_TOKENS) for it in (derived, stored))
        )
        for what, figure in (("decode", decode), ("prefill", prefill)):
            yield Row(f"`{format}` {what}, against a checkpoint stored so", *map(figure, runs), at_least=0.97)


def _adapter(checkpoint: Path, folder: Path) -> Path:
    """A random one for every projection."""
    random, tensors = np.random.default_rng(0), {}
    for key, tensor in load_theta(checkpoint).items():
        if key.endswith("_proj.weight"):
            module, (outputs, inputs) = f"base_model.model.{key.removesuffix('.weight')}", tensor.shape
            for name, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                tensors[f"{module}.lora_{name}.weight"] = random.standard_normal(shape, np.float32) / 50
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))
    return folder


def _rate(bundle: Path) -> float:
    """Megabytes of the layers' projections for each second of CPU time, on all cores."""
    opened = open_bundle(bundle)
    theta, began = open_weights(opened, None), time.process_time()
    for parameter in sorted(opened.manifest.devices[0].parameters, key=lambda it: it.name):
        if "_proj." in parameter.name:
            tensor_of(theta, parameter).read()
    return (
        sum(it.nbytes for key, it in theta.items() if "_proj." in key) / 1e6 / (time.process_time() - began)
    )


def deriving(bench: Workbench) -> Iterator[Row]:
    checkpoint = checkpoints.llama_1b(bench.new_folder())
    adapter = {"adapter": str(_adapter(checkpoint, bench.new_folder()))}
    for what, settings, least in (
        ("`int8`", {"quantize": "int8"}, 300),
        ("`fp8`", {"quantize": "fp8"}, None),
        ("`int4`", {"quantize": "int4"}, 50),
        (f"an adapter of rank {RANK}", adapter, 300),
    ):
        export = bench.export(checkpoint, settings=_IN_BFLOAT16 | settings, batch=1, context=64)
        export.again()
        bundle, packed = export.folder / "bundle", export.folder / "packed"
        (rates,) = in_turns(bench.repeats, partial(_rate, bundle))
        yield Row(f"1B, {what}: deriving", Figure(rates, "MB/s a core"), at_least=least)
        packing = execute(SHARDC, "pack", bundle, "-o", packed, watch_memory=True)
        shutil.rmtree(packed)
        yield Row(f"1B, {what}: peak memory of `pack`", memory([packing]), at_most=500)
        loading = memory([export.run([1], 1, watch_memory=True)], less=_weight_bytes(export) / 1e6)
        yield Row(f"1B, {what}: peak memory of `run`, beyond its weights", loading, at_most=500)


COMPARISONS = {"divergence": divergence, "derived-speed": derived_speed, "deriving": deriving}
