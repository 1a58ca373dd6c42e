import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding.bundle import manifest as m
from sharding.bundle import open_bundle
from sharding.bundle.folder import write_manifest
from sharding.bundle.manifest import VERSION, Piece
from sharding.bundle.repeats import fold, fold_experts, unfold, unfold_experts
from sharding.errors import InputError
from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint

GOLDEN = Path(__file__).parents[1] / "golden"


def golden(version=1):
    return (GOLDEN / f"manifest-v{version}.json").read_text()


def opened(folder, text):
    (folder / "manifest.json").write_text(text, encoding="utf-8")
    return open_bundle(folder).manifest


def edited(path, value):
    document = inner = json.loads(golden())
    *steps, last = (int(step) if step.isdecimal() else step for step in path.split("."))
    for step in steps:
        inner = inner[step]
    inner[last] = value
    return json.dumps(document)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_is_still_read(tmp_path, version):
    manifest = opened(tmp_path, golden(version))
    assert (manifest.model.kind, manifest.model.page_size, manifest.limits["batch"]) == ("decoder", 16, 4)
    assert [[device.id for device in stage.devices] for stage in manifest.stages] == [[0, 1], [2]]
    assert manifest.weights.ties == {"lm_head.weight": "model.embed_tokens.weight"}
    embedding = manifest.devices[1].parameters
    assert (Piece("model.embed_tokens.weight", ((16, 32), (0, 16)), (0, 0)),) in [
        it.pieces for it in embedding
    ]


def test_the_current_version_is_written_byte_for_byte_whatever_the_order_of_its_keys(tmp_path):
    manifest = opened(tmp_path, golden(VERSION))
    write_manifest(tmp_path, replace(manifest, limits=dict(reversed(manifest.limits.items()))))
    assert (tmp_path / "manifest.json").read_text() == golden(VERSION)


def test_a_bom_crlf_and_unknown_fields_change_nothing(tmp_path):
    saved = "\ufeff" + golden().replace("\n", "\r\n").replace('"iree"', '"later": 1, "iree"')
    assert opened(tmp_path, saved) == opened(tmp_path, golden())


def test_a_newer_version_is_refused_with_advice_whatever_else_it_holds(tmp_path):
    with pytest.raises(
        InputError, match=f"has version 99, and this shardc reads up to version {VERSION}"
    ) as caught:
        opened(tmp_path, '{"version": 99, "shardc": "7.0", "stages": "changed"}')
    assert caught.value.hint == "upgrade shardc to 7.0, or export the model again"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        *(
            ("stages.0.devices.0.module.name", name, "is outside the bundle's folder")
            for name in ("../device0.vmfb", "/device0.vmfb", "..", "a\\..\\..\\b")
        ),
        ("files", [{"name": "../tokenizer.json", "sha256": ""}], "is outside the bundle's folder"),
        ("version", "1", "has no valid `version`"),
        ("limits.batch", "4", "Expected `int`, got `str` - at `$.limits"),
        ("limits", {}, "a decoder needs"),
        ("stages", [], "at least one stage"),
        ("stages.1.devices.0.id", 0, "device 0 is listed 2 times"),
        ("stages.0.results", [], "which neither the inputs nor the stage before give"),
        ("stages.1.results", [], "does not give the output `logits`"),
        ("stages.1.devices.0.parameters.0.dtype", "float33", "unknown dtype `float33`"),
        ("stages.0.devices.0.caches.0.shape", ["rows", 2], "is not `pages` or `slots`"),
        (
            "weights.repeated",
            [
                {
                    "key": "{expert}",
                    "stored": {"dtype": "int8", "shape": []},
                    "layers": [0],
                    "experts": [0, 10**12],
                }
            ],
            "5,000,000 tensors, which is the limit",
        ),
        ("weights.tensors", {}, "is not among `weights.tensors`"),
    ],
)
def test_a_damaged_manifest_is_refused(tmp_path, path, value, message):
    with pytest.raises(InputError) as caught:
        opened(tmp_path, edited(path, value))
    assert message in caught.value.message


@pytest.mark.parametrize("text", ["", "[]", "[" * 100_000, "{", "<html>"], ids=len)
def test_what_is_no_manifest_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"is not valid JSON|is not a shardc manifest"):
        opened(tmp_path, text)


def test_what_is_no_bundle_is_refused(tmp_path):
    for folder, message in ((tmp_path, "it has no manifest"), (tmp_path / "none", "no such folder")):
        with pytest.raises(InputError, match=message):
            open_bundle(folder)


KEYS = st.lists(
    st.sampled_from(["a", "0", "1", "2", "01", "{layer}", "{expert}"]), min_size=1, max_size=4
).map(".".join)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.dictionaries(KEYS, st.integers(1, 2), max_size=25))
def test_whatever_the_keys_folding_loses_nothing(sizes):
    tensors = {key: m.Stored("float32", (size,)) for key, size in sizes.items()}
    pieces = [Piece(key, ((0, size),), (at, 0)) for at, (key, size) in enumerate(sorted(sizes.items()))]
    parameters = [m.Parameter(it.key, "float32", (1,), fold_experts([it])) for it in pieces]
    stage = m.Stage((0, 0), None, (), (), (), (m.Device(0, None, tuple(parameters), ()),))
    again = unfold(fold(m.Manifest(VERSION, "", "", None, {}, m.Weights(None, tensors, {}), (stage,))))
    assert again.weights.tensors == tensors
    assert Counter(again.devices[0].parameters) == Counter(parameters)
    assert Counter(unfold_experts(fold_experts(pieces))) == Counter(pieces)


@pytest.mark.sweep
def test_a_manifest_grows_with_neither_the_experts_nor_much_with_the_layers(tmp_path):
    sizes = []
    for layers, experts in ((2, 4), (12, 40)):
        folder = tmp_path / str(layers)
        write_checkpoint(folder / "model", "mixtral", num_hidden_layers=layers, num_local_experts=experts)
        sizes.append((export(folder, "model") / "manifest.json").stat().st_size)
    assert sizes[1] - sizes[0] < 10 * 150  # a line for each layer's cache, and its number in some lists
