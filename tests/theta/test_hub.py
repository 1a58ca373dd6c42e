import shutil
import socket
import threading
import time

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save_file

from sharding import InputError, ShardcError, load_theta
from tests.support.hub_server import serve_hub

ADDRESS = "hf://org/model"


@pytest.fixture
def hub(tmp_path, indexed, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between retries
    (indexed / "tokenizer.json").write_text("{}")
    with serve_hub(tmp_path / "home") as hub:
        hub.commit = hub.publish("org/model", indexed)
        yield hub


def shapes(location):
    return {key: tensor.shape for key, tensor in load_theta(location).items()}


def test_loading_asks_only_for_config_index_and_headers(hub, indexed):
    theta = load_theta(ADDRESS)
    assert shapes(ADDRESS) == shapes(indexed)
    assert (theta.checkpoint.location, theta.config) == (f"{ADDRESS}@{hub.commit}", {"model_type": "llama"})
    assert set(hub.sent) == {path.name for path in indexed.iterdir()} - {"tokenizer.json"}
    assert max(hub.sent.values()) <= 512
    assert theta.checkpoint.file("tokenizer.json").read_text() == "{}"
    assert theta.checkpoint.file("vocab.txt") is None


def test_addresses_are_read_as_huggingface_hub_reads_them(hub, indexed, tmp_path, refusal):
    shutil.copytree(indexed, tmp_path / "outer/deep/inner")
    commit = hub.publish("org/outer", tmp_path / "outer")
    hub.publish("org/model", indexed, "feature/slash")
    for address in ("models/org/model", "org/model@feature%2Fslash", "org/model@feature/slash"):
        assert shapes(f"hf://{address}") == shapes(indexed)
    for address in ("org/outer/deep/inner/", "models/org/outer@main/deep/inner"):
        theta = load_theta(f"hf://{address}")
        assert theta.checkpoint.location == f"hf://org/outer@{commit}/deep/inner"
        assert (shapes(theta.checkpoint.location), theta.config) == (shapes(indexed), {"model_type": "llama"})
    theta.checkpoint.fetch(["w2"])
    assert (theta["w2"].read() == 2).all()
    assert shapes("hf://org/outer/deep/inner/part2.safetensors") == shapes(indexed / "part2.safetensors")
    assert "deep/inner" in refusal("hf://org/outer/deep/iner").hint


def test_headers_are_requested_at_the_same_time(hub):
    hub.on_range = threading.Barrier(3, timeout=10).wait
    assert len(load_theta(ADDRESS)) == 3


def test_only_fetched_files_can_be_read(hub):
    theta = load_theta(ADDRESS)
    shard = theta["w1"].split(1, [0, 1]).shards[1]
    with pytest.raises(InputError, match="`w1` is known by its header alone"):
        shard.read()
    theta.checkpoint.fetch(shard.stored_keys)
    assert hub.downloaded() == {"part1.safetensors"}
    np.testing.assert_array_equal(shard.read(), np.ones((32, 16)))
    assert load_theta(ADDRESS)["w1"] == theta["w1"]
    with pytest.raises(InputError, match="has no tensor `w9`"):
        theta.checkpoint.fetch(["w9"])


def test_a_quantized_weights_key_fetches_all_of_its_parts(hub, indexed):
    homes = (
        '{"m.weight": "part0.safetensors", "m.weight_scale": "part1.safetensors", "w2": "part2.safetensors"}'
    )
    (indexed / "model.safetensors.index.json").write_text(f'{{"weight_map": {homes}}}')
    (indexed / "config.json").write_text(
        '{"quantization_config": {"quant_method": "compressed-tensors",'
        ' "config_groups": {"g": {"weights": {"strategy": "tensor"}}}}}'
    )
    save_file({"m.weight": np.full((2, 2), 3, np.int8)}, indexed / "part0.safetensors")
    save_file({"m.weight_scale": np.full(1, 2, np.float32)}, indexed / "part1.safetensors")
    hub.publish("org/model", indexed)
    theta = load_theta(ADDRESS)
    theta.checkpoint.fetch(["m.weight"])
    assert (theta["m.weight"].read() == 6).all()
    assert "part2.safetensors" not in hub.downloaded()


def test_the_commit_stays_pinned_when_the_branch_moves(hub, indexed):
    old = load_theta(ADDRESS)
    save_file({"w1": np.full(5, 7, np.float32)}, indexed / "part1.safetensors")
    hub.publish("org/model", indexed)
    hub.publish("org/model", indexed, "refs/pr/1")
    old.checkpoint.fetch(["w1"])
    assert (old["w1"].read() == 1).all()
    assert shapes(ADDRESS)["w1"] == shapes(f"{ADDRESS}@refs/pr/1")["w1"] == (5,)
    hub.requests.clear()
    assert shapes(old.checkpoint.location)["w1"] == (32, 32)
    assert not hub.requests


def test_offline_works_with_a_warm_cache_and_says_what_a_cold_one_lacks(hub, refusal):
    online = shapes(ADDRESS)
    hub.go_offline()
    hub.requests.clear()
    theta = load_theta(ADDRESS)
    assert (shapes(ADDRESS), theta.checkpoint.warnings) == (online, ())
    with pytest.raises(ShardcError, match=r"part0\.safetensors is not in the cache, and offline mode is on"):
        theta.checkpoint.fetch(["w0"])
    assert "offline mode is on" in refusal("hf://org/other", ShardcError).message
    assert not hub.requests


def test_offline_works_with_what_another_program_downloaded(hub, indexed):
    for path in indexed.iterdir():
        hf_hub_download("org/model", path.name)
    hub.go_offline()
    theta = load_theta(ADDRESS)
    assert theta.checkpoint.location.endswith(hub.commit)
    assert (theta["w2"].read() == 2).all()


@pytest.mark.parametrize("fault", ["drop", 429, 503])
def test_a_warm_cache_stands_in_for_an_unreachable_hub_with_a_warning(hub, fault):
    load_theta(ADDRESS)
    hub.faults["/"] = fault
    assert f"using the cached commit {hub.commit}" in load_theta(ADDRESS).checkpoint.warnings[0]


def test_a_damaged_or_unwritable_header_cache_is_harmless(hub, tmp_path):
    online, assets = shapes(ADDRESS), tmp_path / "home" / "assets"
    entries = [path for path in assets.rglob("*") if path.is_file()]
    assert entries
    for path in entries:
        path.write_bytes(path.read_bytes().replace(b'"w', b'"x').replace(b"part", b"trap"))
    assert shapes(ADDRESS) == online
    shutil.rmtree(assets)
    assets.touch()
    assert shapes(ADDRESS) == online


def test_a_server_that_ignores_ranges_or_stumbles_once_still_works(hub, indexed):
    hub.honours_ranges = False
    hub.faults["part1"], hub.faults_left = "drop", 1
    assert shapes(ADDRESS) == shapes(indexed)


@pytest.mark.parametrize("place", ["/api/", "config.json", "part1"])
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (429, 3, "is rate-limiting requests"),
        (503, 3, "answered HTTP 503"),
        (403, 2, "denied access"),
        ("drop", 3, "the connection to the Hugging Face Hub failed"),
        ("cut", 3, "the connection to the Hugging Face Hub failed"),
    ],
)
def test_each_failure_has_its_own_message(hub, refusal, place, fault, status, message):
    hub.faults[place] = fault
    error = refusal(ADDRESS, ShardcError)
    assert (message in error.message, ADDRESS in error.message, error.status) == (True, True, status)
    assert error.hint


def test_a_refused_connection_is_explained(hub, refusal):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub.patch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert "the connection to the Hugging Face Hub failed" in refusal(ADDRESS, ShardcError).message


def test_gated_missing_and_misspelt_repositories(hub, refusal):
    assert refusal("hf://org/other").message == "hf://org/other does not exist, or is private"
    assert "a revision that does not exist" in refusal(f"{ADDRESS}@v9").message
    for address in (
        "hf://",
        "hf://datasets/a/b",
        f"{ADDRESS}/../x",
        f"{ADDRESS}@",
        f"{ADDRESS}@../x",
        "hf://a b/c",
    ):
        assert "is not the address of a repository" in refusal(address).message
    hub.gated.add("org/model")
    error = refusal(ADDRESS)
    assert "gated repository" in error.message
    assert "hf auth login" in error.hint


@pytest.mark.parametrize(("kept", "message"), [(0, "is an empty file"), (-96, "96 bytes are missing")])
def test_a_bad_remote_file_is_refused_like_a_local_one(hub, indexed, refusal, kept, message):
    path = indexed / "part2.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    hub.publish("org/model", indexed)
    assert message in refusal(ADDRESS).message


@pytest.mark.parametrize("place", ["/api/", "config.json", "part1"])
@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_refusal_that_passes_is_retried(hub, indexed, place, status):
    hub.faults[place], hub.faults_left = status, 2
    theta = load_theta(ADDRESS)
    assert (set(theta), theta.checkpoint.warnings) == (set(shapes(indexed)), ())
    assert hub.faults_left < 0
