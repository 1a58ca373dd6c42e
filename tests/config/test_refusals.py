"""A config that is wrong or ambiguous is refused with the place, the cause and the way out."""

import random
from pathlib import Path

import pytest

from sharding.config import load_config
from sharding.errors import InputError

GOLDEN = Path(__file__).parent.parent / "golden"
MODEL = "model: {factory: net.py:build, layers: blocks, inputs: {x: {shape: [batch, frames]}}}"


def stages(*written):
    return "stages:\n" + "\n".join(
        f"- {{layers: {layers}, devices: {devices}}}" for layers, devices in written
    )


# What follows the line `weights: m`; the line and the stretch pointed at; the message; a part of the hint.
REFUSED = [
    ("paralel: {}", 2, "paralel", "unknown key `paralel`", "did you mean `parallel`?"),
    ("parallel: {tensors: 2}", 2, "tensors", "unknown key `tensors`", "did you mean `tensor`?"),
    ("Dtype: float32", 2, "Dtype", "unknown key `Dtype`", "did you mean `dtype`?"),
    ("tensor: 2", 2, "tensor", "unknown key `tensor`", "it belongs under `parallel`"),
    ("context: 2", 2, "context", "unknown key `context`", "it belongs under `limits`"),
    ("parallel: {tensor:2}", 2, "tensor:2", "unknown key `tensor:2`", "a space after the colon"),
    ("parallel:\n\xa0\xa0tensor: 2", 3, "\xa0", "U+00A0 (no-break space) is no space", "plain space"),
    ("dtype:\xa0float32\ntarget: cpu", 2, "\xa0", "U+00A0 (no-break space) is no space", "plain space"),
    ("```", 2, "`", "a Markdown code fence", "remove"),
    ("limits: {contxt: 2}", 2, "contxt", "unknown limit `contxt`", "did you mean `context`?"),
    ("dtype: bf16", 2, "bf16", "must be float32, bfloat16 or float16, not `bf16`", "`bfloat16`?"),
    ("dtype: \u201cfloat32\u201d", 2, "\u201cfloat32\u201d", "must be float32", "left double quotation mark"),
    ("target: cuda:sm80", 2, "cuda:sm80", "unknown target `cuda:sm80`", "`cuda:sm_80`?"),
    ("rules: {a: replicated}", 2, "replicated", "not `replicated`", "did you mean `replicate`?"),
    ("rules: {a: {unit: 2}}", 2, "{", "`split` is missing", "{split: 0}"),
    ("rules: {a: {split: -1}}", 2, "-1", "must be the number of a dimension", "count from 0"),
    ("rules: {a: {split: no}}", 2, "no", "must be the number of a dimension", "count from 0"),
    ("rules: {a: {split: 0, unit: 0}}", 2, "0", "`unit` must be a positive number", "head_dim"),
    ("rules: [a]", 2, "[", "`rules` must be a mapping, not a list", "for example"),
    ("dtype: float32\ndtype: float16", 3, "dtype", "duplicate key `dtype`", "also on line 2"),
    ("rules:\n  a: replicate\n  'a': {split: 0}", 4, "'a'", "duplicate key `a`", "also on line 3"),
    ("parallel:\n\ttensor: 2", 3, "\t", "YAML does not allow a tab here", "indent with spaces"),
    ("---\nweights: n", 2, "---", "a second YAML document starts here", "one document"),
    ("rules:\n  *.weight: replicate", 3, "*", "YAML reads a `*` that is not in quotes", '"*.weight"'),
    ("rules:\n  *weight: replicate", 3, "*weight", "no anchor `&weight`", '"*.weight"'),
    ("rules: &r {a: *r}", 2, "*r", "no anchor `&r` ends before it", "quotes"),
    ("parallel: {tensor: 2", 2, "{", "invalid YAML", "the bracket opened on line 2"),
    ("dtype: 'float32\nmemory: 1GB", 2, "'", "invalid YAML", "close the quote"),
    ("<<<<<<< HEAD\ndtype: float32\n=======", 2, "<", "merge conflict", "resolve"),
    ("dtype: !!python/name:os.getcwd a", 2, "!!python/name:os.getcwd a", "takes no YAML tags", "without"),
    ('rules: {"a\\b": replicate}', 2, '"a\\b"', "control character", "single quotes"),
    ("dtype: \x00", 2, "\ufffd", "does not allow the character U+0000", "remove it"),
    ("memory:", 2, "memory", "`memory` has no value", "or remove it"),
    ("memory: ${MEMORY}", 2, "${MEMORY}", "must be a size", "does not expand variables"),
    ("memory: 1,5GB", 2, "1,5GB", "must be a size such as 24GiB or 80GB", "units"),
    ("memory: 0GB", 2, "0GB", "must be a size", "units"),
    ("parallel: {tensor: 0}", 2, "0", "`tensor` must be a whole number from 1 to 4,096, not `0`", "digits"),
    ("parallel: {tensor: true}", 2, "true", "must be a whole number", "digits"),
    ("parallel: {tensor: 2.5}", 2, "2.5", "must be a whole number", "digits"),
    ("parallel: {tensor: 0x10}", 2, "0x10", "must be a whole number", "digits"),
    ("parallel: {pipeline: 4096, tensor: 2}", 2, "2", "8,192 devices, and the limit is 4,096", "pipeline x"),
    ("limits: {context: 2.048}", 2, "2.048", "must be a whole number", "digits"),
    ("limits: {context: 2.000}", 2, "2.000", "must be a whole number", "digits"),
    ("limits: {context: 2,048}", 2, "048", "`048` has no value", "or remove it"),
    ("compiler_flags: [--name, value]", 2, "value", "must be a flag of iree-compile", "--name=value"),
    ("colour: red\nversion: 2", 3, "2", "of version 2, and this shardc reads up to version 1", "upgrade"),
    (stages(("16:32", [0])), 3, "16:32", "must be a range such as 0-11", "a hyphen"),
    (stages(("3-1", [0])), 3, "3-1", "must be a range such as 0-11", "the first layer"),
    (stages(([0, 11], [0])), 3, "[", "not a list", "a hyphen"),
    (stages(("1-5", [0])), 3, "1-5", "layer 0 is in no stage", "layers count from 0"),
    (stages(("0-11", [0]), ("14-29", [1])), 4, "14-29", "layers 12-13 are in no stage", "ends at layer 11"),
    (stages(("0-15", [0]), ("15-29", [1])), 4, "15-29", "layer 15 is in two stages", "both its ends"),
    (stages(("2-3", [0]), ("0-1", [1])), 4, "0-1", "layers 0-1 are listed after 2-3", "in the order"),
    (stages((0, [0, 1]), (1, [1])), 4, "devices", "device 1 is in two stages, 0 and 1", "another number"),
    (stages((0, [0, 0])), 3, "devices", "device 0 is twice in stage 0", "another number"),
    (stages((0, [])), 3, "[", "`devices` is empty", "[0, 1]"),
    (stages((0, 2)), 3, "2", "`devices` must be a list, not `2`", "[0, 1]"),
    (
        "parallel: {}\n" + stages((0, [0])),
        3,
        "stages",
        "`parallel` and `stages` cannot both be given",
        "keep",
    ),
    (MODEL, 2, "shape", "the size `frames` of input `x` has no limit", "limits: {frames: 1024}"),
    (
        MODEL.replace(":build", ""),
        2,
        "net.py",
        "must be `FILE.py:FUNCTION` or `MODULE:FUNCTION`",
        "net.py:build",
    ),
]


def refusal(tmp_path, data):
    path = tmp_path / "plan.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(InputError) as caught:
        load_config(path)
    return caught.value


@pytest.mark.parametrize(("text", "line", "marked", "message", "hint"), REFUSED, ids=[r[0] for r in REFUSED])
def test_refused(tmp_path, text, line, marked, message, hint):
    error = refusal(tmp_path, f"weights: m\n{text}\n")
    at = error.at
    assert message in error.message
    assert hint in error.hint
    assert (at.file, at.line) == (str(tmp_path / "plan.yaml"), line)
    assert at.text[at.column - 1 :][: at.length] == marked


@pytest.mark.parametrize("text", ["", "\n\n", "# nothing yet\n", "---\n", "\ufeff"])
def test_an_empty_file(tmp_path, text):
    error = refusal(tmp_path, text)
    assert (error.message, error.at.line) == ("the config is empty", 1)


def test_weights_are_required(tmp_path):
    assert refusal(tmp_path, "dtype: float32").message == "`weights` is missing"


def test_a_legacy_encoding_is_not_guessed(tmp_path):
    error = refusal(tmp_path, "dtype: float32\nweights: modèle".encode("cp1252"))
    assert (error.message, error.at.line, error.at.column) == ("the config is not valid UTF-8", 2, 13)


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_a_path_that_is_no_file(tmp_path, name):
    with pytest.raises(InputError, match="cannot read the config"):
        load_config(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 300_000, "256 KiB"),
        ("weights: " + "[" * 100_000, "16 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(40)), "20,000"),
        (
            "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "20,000",
        ),
    ],
    ids=["size", "nesting", "aliases", "merges"],
)
def test_limits(tmp_path, text, limit):
    assert limit in refusal(tmp_path, text).message


FRAGMENTS = [
    *"{}[]:,-*&!|>'\"#%@\\\t\n ?",
    "<<: ",
    "\n  ",
    "---",
    "null",
    "9" * 30,
    "\\ud800",
    "\xb2",
    "\u2028",
]


def mutate(text, generator):
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(text))
        other = generator.randrange(len(text))
        insert = generator.choice(["", generator.choice(FRAGMENTS), text[other : other + 12]])
        text = text[:start] + insert + text[start + generator.choice([0, 1, 5, 20]) :]
    return text


@pytest.mark.parametrize("golden", ["config-v1.yaml", "config-v1-own-module.yaml"])
def test_a_damaged_config_is_read_or_refused_at_a_line(tmp_path, golden):
    generator, path, errors = random.Random(0), tmp_path / "plan.yaml", []
    for _ in range(200):
        path.write_text(mutate((GOLDEN / golden).read_text(), generator), encoding="utf-8")
        try:
            load_config(path)
        except InputError as error:
            errors.append(error)
    assert 100 < len(errors) < 200
    assert all(error.at and error.hint for error in errors)
