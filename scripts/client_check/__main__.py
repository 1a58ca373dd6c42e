"""Whether real agent clients get through a tool call and its result, against a server on this machine."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import transformers

from tests.server.families import FAMILIES
from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.manual import blocks

from . import python_clients

TOKENIZER, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 65_536
PYTHON_PACKAGES = (
    "openai anthropic openai-agents pydantic-ai-slim[openai,anthropic] langchain langchain-openai"
)
NODE_PACKAGES = "@openai/codex opencode-ai"
MANUAL_URL, MANUAL_NAME = "http://127.0.0.1:8000", "smol"
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_SHARE": "1",
    "npm_config_offline": "true",  # OpenCode installs a package for plugins as it starts
}
QUIET_CODEX = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false
"""


def _install(work: Path) -> None:
    if not (work / "venv").exists():
        subprocess.run([sys.executable, "-m", "venv", work / "venv"], check=True)
        subprocess.run([work / "venv/bin/pip", "install", "-q", *PYTHON_PACKAGES.split()], check=True)
    if not (work / "node").exists() and shutil.which("npm"):
        subprocess.run(["npm", "install", "--prefix", work / "node", *NODE_PACKAGES.split()], check=True)


def _bundle(work: Path) -> Path:
    """Random weights behind a real vocabulary, with Qwen 3's marks."""
    if not (work / "bundle").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
        tokenizer.add_tokens(["<s>", "</s>", *FAMILIES["qwen3"].marks.split()])
        tokenizer.chat_template = FAMILIES["qwen3"].template
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
        tokenizer.save_pretrained(write_checkpoint(work / "checkpoint", "llama", **sizes))
        export(work, "checkpoint", limits={"batch": 4, "context": CONTEXT})
    return work / "bundle"


def _lines(log: Path, event: str) -> list[dict]:
    lines = (line for line in log.read_text().splitlines() if line.startswith("{") and line.endswith("}"))
    return [line for line in map(json.loads, lines) if line["event"] == event]


@contextmanager
def _serving(bundle: Path, key: str, log: Path) -> Iterator[str]:
    options = ["--port", "0", "--name", python_clients.MODEL, "--api-key", key, "--log-format", "json"]
    command = [sys.executable, "-m", f"{__package__}.scripted_serve", "serve", bundle, *options]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            while not (ready := _lines(log, "serving")):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            yield ready[0]["url"].removesuffix("/v1")
        finally:
            server.terminate()


def _from_manual(language: str, url: str) -> str:
    text = blocks("docs/agents.md", language)[0]
    return text.replace(MANUAL_URL, url).replace(MANUAL_NAME, python_clients.MODEL)


def _answer(command: list, url: str, key: str, forecast: str) -> subprocess.CompletedProcess:
    """In a home of its own, with no other key and no other server to turn to."""
    with tempfile.TemporaryDirectory() as folder:
        (home := Path(folder, "home/.codex")).mkdir(parents=True)
        (home / "config.toml").write_text(QUIET_CODEX + _from_manual("toml", url))
        (project := Path(folder, "project")).mkdir()
        (project / "opencode.json").write_text(_from_manual("json", url))
        (project / "weather.txt").write_text(forecast)
        subprocess.run(["git", "init", "-q", project], check=True)
        exports = (
            line.split()[1:] for line in _from_manual("sh", url).splitlines() if line.startswith("export")
        )
        variables = dict(pair.replace("$SHARDC_API_KEY", key).split("=") for line in exports for pair in line)
        own = {
            "PATH": os.environ["PATH"],
            "HOME": str(home.parent),
            "PWD": str(project),
            "FORECAST": forecast,
        }
        return subprocess.run(
            command,
            cwd=project,
            env=QUIET | variables | own | {"SHARDC_API_KEY": key},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )


@click.command()
@click.argument("words", nargs=-1)
@click.option(
    "--work", type=Path, default="out/check-clients", help="Where the clients and the bundle are kept."
)
def main(words: tuple[str, ...], work: Path) -> None:
    """Install the clients, and have each ask a scripted model a question that needs a tool.

    They are connected by the lines of docs/agents.md, with telemetry, tracing and update checks off. WORDS
    choose the clients that have one of them in their name. The status is 1 if the tool's result does not
    reach the answer, a request is refused, or the second turn misses the prefix cache.
    """
    (work := work.resolve()).mkdir(parents=True, exist_ok=True)
    _install(work)
    commands = {
        name: [work / "venv/bin/python", python_clients.__file__, name] for name in python_clients.CLIENTS
    }
    for name, verb in (("codex", "exec"), ("opencode", "run")):
        if (program := work / "node/node_modules/.bin" / name).exists():
            commands[name] = [program, verb, python_clients.QUESTION]
        else:
            print(f"{name} is not installed, and is left out", file=sys.stderr)
    key, log, failed = secrets.token_hex(8), work / "serve.log", False
    print(
        "| client | route | first prompt | second prompt | of it cached | misses |",
        "|---" * 6 + "|",
        sep="\n",
    )
    with _serving(_bundle(work), key, log) as url:
        for name, command in commands.items():
            if words and not any(word in name for word in words):
                continue
            before, forecast = len(_lines(log, "request")), f"hail {secrets.randbelow(10**6)}"
            result = _answer(command, url, key, forecast)
            requests = _lines(log, "request")[before:]
            # The two longest, since OpenCode also asks for a title.
            turns = sorted(
                (it for it in requests if "cached_tokens" in it), key=lambda it: it["prompt_tokens"]
            )
            first, second = (
                turns[-2:] if turns[1:] else [{"route": "", "prompt_tokens": 0, "cached_tokens": 0}] * 2
            )
            goals = {
                "the answer": result.returncode == 0 and f"The forecast is {forecast}." in result.stdout,
                "only 200": all(it["status"] == 200 for it in requests),
                "the cache": second["cached_tokens"] > max(0, first["prompt_tokens"] - 16),
            }
            misses = ", ".join(goal for goal, is_met in goals.items() if not is_met)
            sizes = first["prompt_tokens"], second["prompt_tokens"], second["cached_tokens"]
            print(f"| {' | '.join(map(str, [name, second['route'], *sizes, misses]))} |", flush=True)
            if misses:
                print(result.stdout[-2000:], result.stderr[-2000:], sep="\n", file=sys.stderr)
            failed |= bool(misses)
    sys.exit(int(failed))


main()
