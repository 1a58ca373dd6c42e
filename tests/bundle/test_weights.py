"""A fine-tune fits a bundle, and any other checkpoint is refused by its first difference."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

from sharding import load_theta
from sharding.bundle import Bundle
from sharding.bundle import manifest as m
from sharding.bundle.weights import describe_weights, fingerprint
from sharding.errors import InputError
from sharding.frontends.builtin.settings import read_settings
from sharding.frontends.fit import open_weights
from tests.support.checkpoints import write_checkpoint
from tests.support.plans import outline_of
from tests.support.quantized import write_quantized

NORM = "model.norm.weight"


def bundle_of(checkpoint):
    """Checking weights needs no modules."""
    theta = load_theta(checkpoint)
    settings = json.loads(json.dumps(read_settings(theta.config).as_json()))
    weights = describe_weights(theta, outline_of(theta), f"../{checkpoint.name}")
    model = m.Model("llama", "decoder", "float32", settings, (), (), front_end="builtin")
    return Bundle(checkpoint.parent / "bundle", m.Manifest(1, "", "", model, {}, weights, ()))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("weights") / "llama", "llama", tie_word_embeddings=True)


def changed(original, folder, settings=None, edit=lambda tensors: None):
    shutil.copytree(original, folder / "changed")
    config = json.loads((original / "config.json").read_text())
    (folder / "changed/config.json").write_text(json.dumps(config | (settings or {})))
    tensors = load_file(original / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "changed/model.safetensors")
    return str(folder / "changed")


def test_the_manifest_has_the_keys_in_use_and_the_ties(original):
    weights = bundle_of(original).manifest.weights
    assert weights.ties == {"lm_head.weight": "model.embed_tokens.weight"}
    assert set(weights.tensors) == set(load_file(original / "model.safetensors"))
    assert weights.tensors[NORM] == m.Stored("float32", (72,))


def test_the_checkpoint_is_found_from_the_bundle(original, tmp_path):
    bundle = bundle_of(original)
    assert open_weights(bundle, None).checkpoint.location == str(original)
    with pytest.raises(InputError, match="is no longer at") as caught:
        open_weights(replace(bundle, folder=tmp_path / "moved"), None)
    assert "--weights" in caught.value.hint


def test_a_fine_tune_fits_in_any_arrangement_of_files_but_has_another_fingerprint(original, tmp_path):
    settings = {"tie_word_embeddings": True, "save_options": {"max_shard_size": "100KB"}, "use_cache": False}
    bundle = bundle_of(original)
    marks = [
        fingerprint(open_weights(bundle, str(folder)), bundle.manifest.weights)
        for folder in (
            original,
            write_checkpoint(tmp_path / "same", "llama", **settings),
            write_checkpoint(tmp_path / "tuned", "llama", seed=1, **settings),
        )
    ]
    assert marks[0] == marks[1] != marks[2]


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        ({}, lambda t: t.pop(NORM), f"it has no tensor `{NORM}`"),
        ({}, lambda t: t.update({NORM: t[NORM][:9]}), f"`{NORM}` has shape [9], but had [72]"),
        ({}, lambda t: t.update({NORM: t[NORM].astype("int32")}), f"`{NORM}` is int32, but was float32"),
        (
            {},
            lambda t: t.update({"lm_head.weight": -t["model.embed_tokens.weight"]}),
            "`lm_head.weight` is a weight of its own, but was tied to `model.embed_tokens.weight`",
        ),
        ({"rms_norm_eps": 0.5}, lambda t: None, "is 0.5, but was 1e-06"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, lambda t: None, "5.0"),
        ({"num_hidden_layers": 3}, lambda t: None, "the setting `"),
    ],
)
def test_another_model_is_refused(original, tmp_path, settings, edit, message):
    with pytest.raises(InputError, match="does not fit the bundle") as caught:
        open_weights(bundle_of(original), changed(original, tmp_path, settings, edit))
    assert message in caught.value.message


def test_quantization_blocks_count_even_where_the_scales_have_the_same_shapes(original, tmp_path):
    first, second = (
        write_quantized(original, tmp_path / str(size), "fp8-block", block=(size, size))[0]
        for size in (64, 48)
    )
    shapes = [{key: it.shape for key, it in load_theta(folder).stored.items()} for folder in (first, second)]
    assert shapes[0] == shapes[1]
    with pytest.raises(InputError, match=r"quantization float8_e4m3fn 48x48, but had float8_e4m3fn 64x64"):
        open_weights(bundle_of(first), str(second))


def test_an_own_module_depends_on_all_of_config_json_but_its_bookkeeping(original, tmp_path):
    bundle = bundle_of(original)
    own = replace(bundle.manifest.model, settings=load_theta(original).config, front_end="module")
    bundle = replace(bundle, manifest=replace(bundle.manifest, model=own))
    assert open_weights(bundle, changed(original, tmp_path / "a", {"transformers_version": "99"}))
    with pytest.raises(InputError, match="the setting `scale` is 2, but was absent"):
        open_weights(bundle, changed(original, tmp_path / "b", {"scale": 2}))
    untied = changed(original, tmp_path / "c", edit=lambda t: t.update({"lm_head.weight": t[NORM]}))
    with pytest.raises(InputError, match=r"it stores `lm_head\.weight`, which was tied"):
        open_weights(bundle, untied)
