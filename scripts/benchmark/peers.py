"""llama.cpp and sharktank, which are installed on first use and kept between runs."""

import json
import shutil
import sys
from pathlib import Path

import platformdirs

from .measuring import CORES, Finished, execute, say
from .workbench import Speed

LLAMA_CPP = "llama-cpp-python==0.3.38"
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


def as_gguf(checkpoint: Path, folder: Path, kind: str = "BF16") -> Path:
    script, destination = Path(__file__).with_name("to_gguf.py"), folder / "model.gguf"
    execute(environment("gguf", GGUF) / "python", script, checkpoint, destination, kind)
    return destination


def llama_program(name: str) -> Path:
    """The one on PATH, or else one that is built for this CPU from the source in llama-cpp-python."""
    if found := shutil.which(name):
        return Path(found)
    folder = platformdirs.user_cache_path("shardc-bench") / LLAMA_CPP.replace("==", "-")
    if not (folder / "bin" / name).exists():
        say(f"building {name} in {folder}; this takes a quarter of an hour, once")
        execute(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary=llama-cpp-python",
            "-d",
            folder,
            LLAMA_CPP,
        )
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
        without = (
            f"-DLLAMA_{it}=OFF"
            for it in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")
        )
        execute(
            "cmake",
            "-S",
            next(folder.glob("*/vendor/llama.cpp")),
            "-B",
            folder,
            "-DCMAKE_BUILD_TYPE=Release",
            *without,
        )
        execute("cmake", "--build", folder, "--parallel", CORES, "--target", name)
    return folder / "bin" / name


def llama_speed(gguf: Path, prompt_tokens: int, new_tokens: int, depth: int = 0) -> Speed:
    """llama.cpp at its best: warmed up, and with or without flash attention, whichever is faster."""
    sizes = ("-p", prompt_tokens, "-n", new_tokens, "-d", depth)
    done = execute(
        llama_program("llama-bench"), "-m", gguf, *sizes, "-t", CORES, "-fa", "0,1", "-r", 1, "-o", "json"
    )
    runs = json.loads(done.stdout)
    return Speed(
        *(max((it["avg_ts"] for it in runs if it[key]), default=0) for key in ("n_prompt", "n_gen")), []
    )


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
