"""llama.cpp and sharktank, each in an environment of its own that is kept between runs."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from .measuring import CORES, Finished, execute, say
from .workbench import Speed

LLAMA_CPP = ("llama-cpp-python==0.3.38",)
GGUF = ("gguf==0.19.0", "ml_dtypes", "safetensors")
SHARKTANK = tuple(
    f"{name}==3.9.0"
    for name in ("amdsharktank", "iree-turbine", "wave-lang", "iree-base-compiler", "iree-base-runtime")
)


def environment(name: str, *installs: tuple[str, ...]) -> Path:
    """The `bin` folder of an environment into which pip has put each group of requirements in turn."""
    folder = platformdirs.user_cache_path("shardc-bench") / name
    record = folder / "made-from"
    if not record.exists() or record.read_text() != repr(installs):
        say(f"installing {name} into {folder}; this takes minutes, once")
        execute(sys.executable, "-m", "venv", "--clear", folder)
        for requirements in installs:
            execute(folder / "bin/python", "-m", "pip", "install", *requirements)
        record.write_text(repr(installs))
    return folder / "bin"


def as_gguf(checkpoint: Path, folder: Path) -> Path:
    script, destination = Path(__file__).with_name("to_gguf.py"), folder / "model.gguf"
    execute(environment("gguf", GGUF) / "python", script, checkpoint, destination)
    return destination


@dataclass(frozen=True)
class LlamaCpp:
    python: Path
    gguf: Path

    SCRIPT = Path(__file__).with_name("inside_llama_cpp.py")

    @classmethod
    def load(cls, checkpoint: Path, folder: Path) -> "LlamaCpp":
        return cls(environment("llama.cpp", LLAMA_CPP) / "python", as_gguf(checkpoint, folder))

    def generate(self, prompt: list[int], new_tokens: int) -> Speed:
        done = execute(self.python, self.SCRIPT, self.gguf, CORES, new_tokens, *prompt)
        return Speed(**json.loads(done.stdout))


def sharktank_export(checkpoint: Path, folder: Path) -> Finished:
    """Import, export and compile two pipeline stages: the time of all three, and the highest peak."""
    programs = environment("sharktank", ("torch==2.13.0",), SHARKTANK)
    parameters, program = folder / "model.irpa", folder / "model.mlir"
    commands = [
        (
            *(programs / "python", "-m", "amdsharktank.tools.import_hf_dataset"),
            *("--config-json", checkpoint / "config.json", "--params", checkpoint / "model.safetensors"),
            *("--output-irpa-file", parameters),
        ),
        (
            *(
                programs / "python",
                "-m",
                "amdsharktank.examples.export_paged_llm_v1",
                "--irpa-file",
                parameters,
            ),
            *("--output-mlir", program, "--output-config", folder / "model.json"),
            *("--bs-prefill", 1, "--bs-decode", 1, "--pipeline-parallelism-size", 2),
        ),
        (
            *(programs / "iree-compile", program, "-o", folder / "model.vmfb"),
            *("--iree-hal-target-device=local[0]", "--iree-hal-target-device=local[1]"),
            *("--iree-hal-local-target-device-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"),
            "--iree-llvmcpu-stack-allocation-limit=131072",
        ),
    ]
    steps = [execute(*command, watch_memory=True) for command in commands]
    say("sharktank's import, export and compile: " + ", ".join(f"{step.seconds:.0f} s" for step in steps))
    return Finished("", sum(step.seconds for step in steps), max(step.peak_bytes for step in steps))
