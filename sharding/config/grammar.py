"""Every key of a config. The reader and the JSON Schema are both made from these definitions."""

from sharding.config import scalars
from sharding.config.fields import Either, Key, ListOf, MapOf, Record, Schema, Word
from sharding.config.quantize import QUANTIZE
from sharding.config.rules import RULES
from sharding.config.types import DEFAULT_LIMITS, DTYPE_BYTES
from sharding.targets import known_targets, parse_target

VERSION = 1
MAX_DEVICES = 4096
MAX_SHARE = 10_000
MAX_LIMIT = 2**31 - 1  # positions are 32-bit integers
FILL = "fill"
MAX_STARS = 4  # in a pattern under `rename`
SCHEMA_FILE = "shardc.schema.json"

_INPUT_DTYPES = [*DTYPE_BYTES, "int64", "int32", "int16", "int8", "uint8", "bool"]
_COUNT = scalars.integer(1, MAX_DEVICES)
_TARGET = Word(
    "a target such as cpu or cuda:sm_80",
    lambda node: parse_target(node.text, node.at),
    {"type": "string", "examples": known_targets()},
    "`shardc targets` lists them",
)
_FLAGS = ListOf(
    scalars.text("a flag of iree-compile", "--name=value", "--.+"),
    '["--iree-opt-level=O3"]',
    may_be_empty=True,
)
_EXPERTS = Key(scalars.SWITCH, "Give each rank whole experts, in place of a slice of every expert.", False)
_CONTEXT = Key(scalars.SWITCH, "Split the cache by tokens wherever ranks would hold the same heads.", False)
_DEVICES = ListOf(scalars.integer(0, MAX_DEVICES - 1), "[0, 1]")
_BUDGETS: Either[object] = Either(scalars.MEMORY, ListOf(scalars.MEMORY, "[24GiB, 8GiB]"))
_SHARES = Key(ListOf(scalars.integer(1, MAX_SHARE), "[3, 1]"), "How much of the work each device gets.", ())

_BYTE_RATE = scalars.rate("450GB/s or 10Gb/s")
_FIGURES = {
    "bandwidth": Key(_BYTE_RATE, "How fast a device reads its memory."),
    "compute": Key(
        scalars.rate("989TFLOP/s", "(?:FLOP|[fF]lop)(?:/s|[sS])?"), "How fast it multiplies, in `dtype`."
    ),
    "link": Key(_BYTE_RATE, "How fast it sends to the other devices of its host."),
    "network": Key(_BYTE_RATE, "How fast it sends to other hosts."),
    "latency": Key(
        scalars.DURATION, "What the smallest exchange takes: between hosts, if there are several."
    ),
}
_FIGURES_EXAMPLE = "hardware: {bandwidth: 3350GB/s, compute: 989TFLOP/s, link: 450GB/s}"
_HARDWARE = Record({**_FIGURES, "per_host": Key(_COUNT, "How many devices a host has.")}, _FIGURES_EXAMPLE)
_OWN_HARDWARE = Key(Record(_FIGURES, _FIGURES_EXAMPLE), "These devices' figures, over the top level's.")
_EXPERT_DEVICES = Record(
    {
        "devices": Key(_DEVICES, "The devices that hold the routed experts.", required=True),
        "target": Key(_TARGET, "In place of the stage's target."),
        "memory": Key(_BUDGETS, "Their budget, or each one's."),
        "shares": _SHARES,
        "hardware": _OWN_HARDWARE,
    },
    "experts: {devices: [1], target: cpu, memory: 256GiB}",
)

_PARALLEL = Record(
    {
        "pipeline": Key(_COUNT, "How many stages the layers are cut into.", 1),
        "tensor": Key(_COUNT, "How many devices share each stage's weights.", 1),
        "experts": _EXPERTS,
        "context": _CONTEXT,
    },
    "parallel: {pipeline: 2, tensor: 2}",
)
_STAGE = Record(
    {
        "layers": Key(scalars.LAYERS, "The first and last layer, such as 0-11, or one layer.", required=True),
        "devices": Key(_DEVICES, "The stage's devices, by rank.", required=True),
        "shares": _SHARES,
        "target": Key(_TARGET, "In place of the top level's target."),
        "memory": Key(_BUDGETS, "In place of the top level's budget: one for all, or one for each device."),
        "experts": Key(
            Either[object](scalars.SWITCH, _EXPERT_DEVICES),
            "With true, each rank holds whole experts. Or devices of their own for the routed experts.",
            False,
        ),
        "context": _CONTEXT,
        "hardware": _OWN_HARDWARE,
        "compiler_flags": Key(_FLAGS, "Added after the top level's flags.", ()),
    },
    "{layers: 0-11, devices: [0, 1]}",
)
_INPUT = Record(
    {
        "shape": Key(
            ListOf(scalars.EXTENT, "[batch, context, 32]", may_be_empty=True),
            "A name is a dynamic size, bounded under `limits`.",
            required=True,
        ),
        "dtype": Key(scalars.choice(_INPUT_DTYPES), "The type of the elements.", "float32"),
    },
    "{shape: [batch, context, 32], dtype: float32}",
)
_MODEL = Record(
    {
        "factory": Key(
            scalars.text(
                "`FILE.py:FUNCTION` or `MODULE:FUNCTION`",
                "net.py:build",
                r"(?:.+\.py|\w+(?:\.\w+)*)\s*:\s*\w+",
            ),
            "FILE.py:FUNCTION or MODULE:FUNCTION. It takes config.json as a dict and returns an nn.Module.",
            required=True,
        ),
        "layers": Key(
            scalars.text("a path of attributes", "encoder.blocks", r"[^.\s]+(?:\.[^.\s]+)*"),
            "The path of the module's list of repeated layers.",
            required=True,
        ),
        "inputs": Key(
            MapOf(_INPUT, "{x: {shape: [batch, 32]}}"), "The arguments of `forward`, by name.", required=True
        ),
        "rename": Key(
            MapOf(scalars.text("a name in the module", '"*"'), '{"wav2vec2.*": "*"}'),
            "From the checkpoint's keys to the module's, in turn. Each * takes what the pattern's matched.",
            (),
        ),
        "minimums": Key(
            MapOf(scalars.integer(1, MAX_LIMIT), "{frames: 400}"), "The least of each dynamic size.", ()
        ),
    },
    "model: {factory: net.py:build, layers: blocks, inputs: {x: {shape: [batch, 32]}}}",
)
_LIMITS = MapOf(
    scalars.or_word(scalars.integer(1, MAX_LIMIT), FILL),
    "{batch: 4, context: 2048}",
    known={
        "batch": f"The most rows in a batch; {DEFAULT_LIMITS['batch']} by default.",
        "context": f"The most tokens in a row; {DEFAULT_LIMITS['context']} by default, or the model's own.",
        "tokens": "The cache, as one pool for all rows; `fill` takes what `memory` leaves.",
        "step": "The most tokens in one step; 256 by default, or 2048 if every target is a GPU.",
        "snapshots": "The recurrent or windowed states that prefix caching keeps; `batch` by default.",
    },
)

CONFIG = Record(
    {
        "version": Key(scalars.integer(1, VERSION), "The version of this format.", VERSION),
        "extends": Key(
            scalars.text("a path", "../base.yaml"), "A config to start from; relative to this file."
        ),
        "weights": Key(
            scalars.text("a path or hf://ORG/NAME", "weights: ./model"),
            "hf://ORG/NAME[@REVISION], a folder, a .safetensors file or an index; relative to this file.",
            required=True,
        ),
        "adapter": Key(
            scalars.text("a path or hf://ORG/NAME", "adapter: ./lora"),
            "A PEFT LoRA that is merged into the weights as they load: a folder, or hf://ORG/NAME[@REVISION].",
        ),
        "quantize": Key(QUANTIZE, "The format that the weights are rounded to as they load."),
        "parallel": Key(_PARALLEL, "Stages of equal width, cut so that the fullest device holds least."),
        "stages": Key(
            ListOf(_STAGE, f"[{_STAGE.example}]"), "The stages spelled out, in place of `parallel`.", ()
        ),
        "replicas": Key(_COUNT, "How many copies of the whole layout share the requests.", 1),
        "target": Key(_TARGET, "What the modules are compiled for; cpu by default.", parse_target("cpu")),
        "dtype": Key(
            scalars.choice(list(DTYPE_BYTES)),
            "Of activations and the cache. Not of the weights.",
            "float32",
        ),
        "cache_dtype": Key(
            scalars.choice(["float8", *DTYPE_BYTES]), "Of keys and values; by default `dtype`."
        ),
        "hardware": Key(_HARDWARE, "A device's figures for the estimates, over those of the target."),
        "prompt_tokens": Key(
            scalars.integer(1, MAX_LIMIT), "The length of the prompts that the estimates and `bench` take."
        ),
        "memory": Key(scalars.MEMORY, "Each device's budget for weights and cache, such as 24GiB."),
        "limits": Key(_LIMITS, "The bounds of dynamic sizes, and the size of the cache.", ()),
        "rules": Key(RULES, "Globs over checkpoint keys, laid over the family's. The last match wins.", ()),
        "compiler_flags": Key(_FLAGS, "Further flags for iree-compile.", ()),
        "inputs": Key(
            ListOf(scalars.choice(["text", "image"]), "[text, image]"),
            "With `image`, the vision tower and its projector are exported too.",
        ),
        "draft": Key(
            scalars.choice(["mtp"]),
            "With `mtp`, the checkpoint's multi-token prediction layer is exported too.",
        ),
        "implementation": Key(
            scalars.choice(["auto", "builtin", "transformers"]),
            "Whose code the model is: with auto, a built-in family's where there is one, else transformers'.",
            "auto",
        ),
        "model": Key(_MODEL, "Your own module, in place of a built-in family. It needs --allow-code."),
    },
    "weights: hf://HuggingFaceTB/SmolLM2-135M-Instruct",
)


def config_schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "shardc config",
        **CONFIG.schema(),
        "required": [],
        "anyOf": [{"required": ["weights"]}, {"required": ["extends"]}],
        "not": {"required": ["parallel", "stages"]},
    }
