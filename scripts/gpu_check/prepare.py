"""Writes what the check needs where there is no network: bundles, small weights, their logits, and wheels."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from scripts.gpu_check import CONTEXT, COUNTS, DECODING_ROWS, FOLDER
from scripts.gpu_check.kernel_modules import write_kernels
from sharding.compiler.iree.flags import resolve_target
from sharding.targets import parse_target
from sharding.verify.unsharded import TOLERANCES
from tests.support.bundles import export
from tests.support.quantized import write_quantized
from tests.support.sparse import write_sparse_llama
from tests.support.tiny_models import write_tiny

MOST_BYTES = 55 * 2**20  # which leaves room for the checkout within 64 MiB
WHEELS = ["iree-base-runtime", "ml_dtypes", "msgspec", "platformdirs", "psutil", "pyyaml"]
_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
_SIZES |= {"max_position_embeddings": CONTEXT}
_DENSE = _SIZES | {"hidden_size": 256, "intermediate_size": 2048}
# Without routers, whose choices rounding would change.
_RECURRENT = _SIZES | {"hidden_size": 128, "mlp_only_layers": [0, 1], "linear_key_head_dim": 32}
_RECURRENT |= {"linear_value_head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
# A model type, its sizes, its weight format and its ranks.
MODELS = {
    "dense": ("llama", _DENSE, None, 1),
    "dense on 2 ranks": ("llama", _SIZES | {"hidden_size": 128}, None, 2),
    "experts": ("mixtral", _SIZES | {"hidden_size": 128, "intermediate_size": 512}, None, 1),
    "4-bit": ("llama", _DENSE, "int4-group", 1),
    "recurrent": ("qwen3_next", _RECURRENT, None, 1),
}


@torch.no_grad()
def write_model(folder: Path, model_type: str, sizes: dict, scheme: str | None) -> None:
    """Its weights in bfloat16, two rows of tokens, and what transformers makes of those in float32."""
    with tempfile.TemporaryDirectory() as scratch:
        weights = twin = Path(scratch, "stored")
        write_tiny(Path(scratch, "wide"), model_type, **sizes).bfloat16().save_pretrained(weights)
        if scheme:
            weights, twin = write_quantized(weights, scratch, scheme, group=128)
        shutil.copytree(weights, folder / "weights")
        options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        model = transformers.AutoModelForCausalLM.from_pretrained(twin, **options)
        tokens = torch.randint(model.config.vocab_size, (2, CONTEXT), generator=torch.manual_seed(0))
        logits = model(input_ids=tokens, use_cache=False).logits[[0, 1], torch.tensor(COUNTS).cumsum(0) - 1]
    np.savez(folder / "expected.npz", tokens=tokens.int().numpy(), logits=logits.numpy())


def write_speed_model(folder: Path, target: str, shape: dict, prompt: int) -> dict:
    """Of its weights, only the headers travel. It gives their config."""
    weights = write_sparse_llama(folder / "weights", **shape)
    export(
        folder,
        "weights",
        target=target,
        dtype="bfloat16",
        limits={"context": 2 * prompt, "batch": max(DECODING_ROWS)},
    )
    for path in weights.glob("*.safetensors"):
        with open(path, "r+b") as file:
            file.truncate(8 + int.from_bytes(file.read(8), "little"))
    return json.loads((weights / "config.json").read_text())


def download_wheels(folder: Path, python: str, machine: str) -> None:
    platforms = [f"--platform=manylinux{it}_{machine}" for it in ("2014", "_2_27", "_2_28")]
    command = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--only-binary=:all:"]
    options = ["--constraint=constraints.txt", f"--python-version={python}", *platforms, f"--dest={folder}"]
    subprocess.run([*command, *options, *WHEELS], check=True)


def case(name: str, kind: str, seconds: int, settings: dict) -> dict:
    """`kind` is the module whose `check` takes the settings."""
    return {"name": name, "kind": kind, "seconds": seconds, "settings": settings}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/check-gpu prepare", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help="a new one")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--python", default="3.12", help="the version on the machine with the card")
    parser.add_argument("--machine", default="x86_64", help="its processor")
    parser.add_argument(
        "--shape", type=json.loads, default={}, help="JSON that changes Llama 3 8B's settings"
    )
    parser.add_argument("--prompt", type=int, default=2048, help="its tokens, for the speeds")
    options = parser.parse_args()
    folder, numbers = options.folder.resolve(), []
    if folder.exists():
        parser.error(f"{folder} exists; remove it, or name another")
    download_wheels(folder / "wheels", options.python, options.machine)
    for name, (model_type, sizes, scheme, ranks) in MODELS.items():
        write_model(folder / name, model_type, sizes, scheme)
        for dtype in ("bfloat16", "float32"):
            print(f"compiling {name} in {dtype}", file=sys.stderr)
            (folder / name / dtype).mkdir()
            settings = {"dtype": dtype, "parallel": {"tensor": ranks}, "limits": {"context": CONTEXT}}
            export(folder / name / dtype, "../weights", target=options.target, **settings)
            settings = {"model": name, "dtype": dtype, "tolerance": TOLERANCES[dtype]}
            numbers.append(case(f"{name} in {dtype}", "numbers", 60, settings))
    print("compiling the model for the speeds", file=sys.stderr)
    config = write_speed_model(folder / "speed", options.target, options.shape, options.prompt)
    print("compiling the single kernels", file=sys.stderr)
    kernels = partial(
        write_kernels, folder, resolve_target(parse_target(options.target)), config, options.prompt
    )
    first, *others = sorted(numbers, key=lambda it: it["settings"]["dtype"])
    cases = [
        first,  # whether anything runs
        case("speed", "speed", 240, {"prompt": options.prompt}),
        *others[: len(MODELS) - 1],
        *(case(f"kernel {name}", "kernels", 60, settings) for name, settings in kernels(others=False)),
        *others[len(MODELS) - 1 :],  # float32 has only the plain kernels
        *(
            case(f"other tiles for {name}", "kernels", 90, settings)
            for name, settings in kernels(others=True)
        ),
    ]
    (folder / "check.json").write_text(json.dumps(cases, indent=1))
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"wrote {size / 2**20:.0f} MiB to {folder}", file=sys.stderr)
    if size >= MOST_BYTES:
        sys.exit(f"error: that is not under {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
