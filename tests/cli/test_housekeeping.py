import json

from sharding.cache import CompileCache
from sharding.files import key_of
from sharding.targets import parse_target
from tests.support.cli import shardc


def test_targets_lists_what_a_config_takes_and_the_devices_here():
    listing = json.loads(shardc("targets", "--json").stdout)
    assert {parse_target(name).kind for name in listing["targets"]} == {
        "cpu",
        "cuda",
        "rocm",
        "vulkan",
        "metal",
    }
    assert listing["devices"][0]["uri"] == "local-task"
    assert "vulkan://0" in [device["uri"] for device in listing["devices"]]


def test_the_table_of_targets_loses_no_name():
    words = shardc("targets").stdout.split()
    assert {"cpu[:NAME]", "cuda:NAME", "metal", "apple-m4", "sm_90", "h100", "local-task"} <= set(words)


def test_cache_shows_and_clears(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDC_CACHE", str(tmp_path))
    CompileCache().put(key_of("one"), bytes(1000))
    assert shardc("cache").stdout.splitlines()[:2] == [f"folder   {tmp_path}", "entries  1"]
    assert json.loads(shardc("cache", "--json").stdout)["bytes"] > 1000

    cleared = json.loads(shardc("cache", "--clear", "--json").stdout)
    assert (cleared["entries"], cleared["bytes"]) == (0, 0)
    assert CompileCache().get(key_of("one")) is None
