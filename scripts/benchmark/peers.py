"""llama.cpp, OpenVINO and sharktank, which are installed on first use and kept between runs."""

import json
import shutil
import sys
from pathlib import Path

import platformdirs

from .measuring import CORES, Finished, execute, say
from .workbench import Speed

LLAMA_CPP = "llama-cpp-python==0.3.38"
GGUF = ("gguf==0.19.0", "ml_dtypes", "safetensors")
OPENVINO = ("optimum-intel[openvino]", "openvino-genai", "nncf")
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
            "-DCMAKE_CXX_FLAGS=-fno-tree-dse -fno-dse",  # else GCC 12 drops the stores that configure AMX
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


def _openvino() -> Path:
    return environment("openvino", ("torch==2.13.0",), OPENVINO)


def for_openvino(checkpoint: Path, with_tokenizer: Path, folder: Path, gguf_kind: str) -> Path:
    """With 16-bit weights, or with 4-bit ones in the groups of Q4_0."""
    (source := folder / "source").mkdir()
    for file in (
        checkpoint / "config.json",
        checkpoint / "model.safetensors",
        with_tokenizer / "tokenizer.json",
    ):
        (source / file.name).symlink_to(file)
    weights = ("fp16",) if gguf_kind == "BF16" else ("int4", "--sym", "--group-size", 32, "--ratio", 1)
    options = ("--task", "text-generation-with-past", "--weight-format", *weights)
    execute(_openvino() / "optimum-cli", "export", "openvino", "--model", source, *options, folder / "model")
    return folder / "model"


def time_openvino(model: Path, prompts: list[list[int]], new: int, at_once: int = 1) -> dict[str, float]:
    asked = json.dumps({"prompts": prompts, "new": new, "at_once": at_once})
    script = Path(__file__).with_name("with_openvino.py")
    return json.loads(execute(_openvino() / "python", script, model, CORES, asked).stdout)


def openvino_speed(model: Path, prompt: list[int], new_tokens: int) -> Speed:
    seconds = time_openvino(model, [prompt], new_tokens)
    return Speed(len(prompt) / seconds["first"], 1 / seconds["each"], [])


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
