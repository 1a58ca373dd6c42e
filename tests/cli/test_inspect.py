import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.cli import shardc
from tests.support.plans import write_smollm2_shape
from tests.support.sparse import write_sparse_checkpoint


def test_repeated_tensors_share_a_row(tmp_path):
    result = shardc("inspect", write_smollm2_shape(tmp_path))
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert (result.exit_code, result.stderr, len(lines)) == (0, "", 14)
    assert "model.layers.*.self_attn.k_proj.weight 30 bfloat16 [192, 576] 6.3 MiB" in lines
    assert lines[-2] == "272 tensors in 1 file: 134,515,008 parameters, 256.6 MiB"
    assert lines[-1].startswith("llama: 30 layers; vocab 49152, hidden 576, heads 9, kv_heads 3")


def test_json_lists_every_tensor_and_those_unused(tmp_path):
    plain = write_smollm2_shape(tmp_path / "plain", num_hidden_layers=11)
    tensors = json.loads(shardc("inspect", plain, "--json").stdout)["tensors"]
    assert tensors[-1] == {"name": "model.norm.weight", "dtype": "bfloat16", "shape": [576], "bytes": 1152}
    assert tensors[-2]["name"].startswith("model.layers.10.")

    shapes = {tensor["name"]: tensor["shape"] for tensor in tensors} | {"score.weight": [2, 576]}
    extra = write_sparse_checkpoint(
        tmp_path / "extra", json.loads((plain / "config.json").read_text()), shapes
    )
    document = json.loads(shardc("inspect", extra, "--json").stdout)
    assert (document["family"], document["layers"], document["unused"]) == ("llama", 11, ["score.weight"])
    assert shardc("inspect", extra).stdout.splitlines()[-3].split()[-1] == "unused"


def test_weights_of_no_family_are_listed_with_their_keys_as_text(tmp_path):
    save_file({"[bold red]a[/]\x1b[2J": np.zeros((2, 3), np.float32)}, tmp_path / "net.safetensors")
    result = shardc("inspect", tmp_path / "net.safetensors")
    assert result.exit_code == 0
    assert "[bold red]a[/]\\x1b[2J" in result.stdout
    assert result.stderr.startswith("warning: shardc has no model for these weights")


def test_only_the_numbers_that_differ_become_stars(tmp_path):
    tensors = {f"blocks.{layer}.{part}.bias": np.zeros(part + 1) for layer in range(3) for part in (0, 2)}
    save_file(tensors, tmp_path / "net.safetensors")
    rows = shardc("inspect", tmp_path / "net.safetensors").stdout.splitlines()[1:3]
    assert [row.split()[:2] for row in rows] == [["blocks.*.0.bias", "3"], ["blocks.*.2.bias", "3"]]


def test_absent_weights_are_refused(tmp_path):
    result = shardc("inspect", tmp_path / "absent")
    assert (result.exit_code, result.stdout) == (2, "")
