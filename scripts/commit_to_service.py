"""The steps of scripts/check-deployment. Nothing is sent anywhere but to the mock, on loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from safetensors.numpy import load_file, save_file

from scripts.benchmark.checkpoints import smollm2
from tests.support.hub_server import Hub, serve_hub
from tests.support.processes import free_port, started

ROOT = Path(__file__).parents[1]
SHARDC = Path(sys.executable).with_name("shardc")
CONFIG = (
    "weights: hf://team/model\nquantize: int8\nparallel: {pipeline: 2}\nlimits: {batch: 2, context: 512}\n"
)
CHANGED = "model.layers.20.mlp.down_proj.weight"  # in the second stage
LOADING_SECONDS = 300


def run(*command: object, status: int = 0, env: dict[str, str] | None = None) -> str:
    words = list(map(str, command))
    print(f"\n$ {' '.join(words)}", flush=True)
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {}), check=False)
    print(done.stdout[:1500], end="", flush=True)
    require(done.returncode == status, f"it ended with {done.returncode}, not {status}")
    return done.stdout


def require(holds: bool, fault: str) -> None:
    if not holds:
        sys.exit(f"error: {fault}")


def install_runtime(folder: Path) -> Path:
    """From a copy, because pip builds in the source's folder."""
    source = folder.with_name("source")
    for name in ("runtime", "sharding", "cli"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "build"))
    shutil.copy(ROOT / "pyproject.toml", source)
    run(sys.executable, "-m", "venv", folder)
    pinned, apart = ("--constraint", ROOT / "constraints.txt"), {"PYTHONPATH": ""}
    run(folder / "bin/pip", "install", "-qq", *pinned, source / "runtime", env=apart)
    require(
        "torch is not installed" in run(folder / "bin/shardc", "--version", env=apart),
        "the runtime brought torch",
    )
    return folder / "bin/shardc"


def commit_config() -> None:
    run("git", "init", "--quiet", "repository")
    Path("repository/model.yaml").write_text(CONFIG)
    run(SHARDC, "plan", "repository/model.yaml", "--lock", "repository/model.lock")
    run("git", "-C", "repository", "add", ".")
    author = ("-c", "user.name=shardc", "-c", "user.email=")
    run("git", "-C", "repository", *author, "commit", "--quiet", "--message", "Deploy the model")


def build() -> str:
    """What CI does. It gives the address of the bundle."""
    run("git", "clone", "--quiet", "repository", "checkout")
    run(SHARDC, "plan", "checkout/model.yaml", "--check", "checkout/model.lock")
    run(SHARDC, "export", "checkout/model.yaml", "-o", "bundle")
    run(SHARDC, "verify", "bundle", "--record", "record")
    run(SHARDC, "pack", "bundle", "--reference", "record", "-o", "packed")
    return run(SHARDC, "push", "packed", "hf://team/bundle").strip()


def build_with_a_changed_weight(hub: Hub, checkpoint: Path) -> str:
    changed = shutil.copytree(checkpoint, Path("changed"))
    tensors = load_file(changed / "model.safetensors")
    tensors[CHANGED][0, 0] += 8
    save_file(tensors, changed / "model.safetensors")
    hub.publish("team/model", changed)
    run(SHARDC, "plan", "checkout/model.yaml", "--check", "checkout/model.lock", status=1)
    run(SHARDC, "pack", "bundle", "--weights", changed, "--reference", "record", "-o", "packed")
    return run(SHARDC, "push", "packed", "hf://team/bundle@changed").strip()


def chat(shardc: Path, address: str, env: dict[str, str]) -> str:
    port, deadline = free_port(), time.monotonic() + LOADING_SECONDS
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(question | {"max_tokens": 20}).encode(),
        {"Content-Type": "application/json"},
    )
    print(f"\n$ {shardc} serve {address}", flush=True)
    with started(shardc, "serve", address, "--port", port, env=env) as server:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(request) as reply:  # until it has loaded
                return json.load(reply)["choices"][0]["message"]["content"]
            time.sleep(0.5)
        if server.poll() is None:
            server.kill()
        sys.exit(f"error: the server gave no answer:\n{server.communicate()[1]}")


def main(work: Path) -> None:
    checkpoint = smollm2()
    os.chdir(work)
    # The host has nothing of the checkout, and a cache of its own.
    host = {"PYTHONPATH": "", "HF_HOME": "host", "HF_HUB_CACHE": "host/hub", "HF_ASSETS_CACHE": "host/assets"}
    shardc = install_runtime(work / "runtime-only")
    with serve_hub(work / "ci") as hub:
        hub.publish("team/model", checkpoint)
        commit_config()
        address, changed = build(), build_with_a_changed_weight(hub, checkpoint)
        require(hub.private == {"team/bundle"}, "the bundle's repository is not private")
        hub.requests.clear()
        run(shardc, "inspect", address, env=host)
        run(shardc, "verify", address, env=host)
        print(answer := chat(shardc, address, host))
        require("Paris" in answer, "the model does not name Paris")
        verdict = json.loads(run(shardc, "verify", changed, "--json", status=1, env=host))
        require(verdict["diverged"] == 1, "`verify` does not name the stage that holds the changed weight")
        require(not any("team/model" in it for it in hub.requests), "the host asked for the checkpoint")
    print("\nThe bundle is verified and answers on a host that only runs, and the changed one fails there.")


if __name__ == "__main__":
    os.environ.pop("HF_TOKEN", None)
    with tempfile.TemporaryDirectory(prefix="shardc-deployment-") as scratch:
        main(Path(scratch))
