"""`push`, bundles at hf:// and `inspect` of a bundle, against a mock of the hub."""

import functools
import json

import pytest

import sharding
from tests.support.bundles import export, exported, scratch_folder
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.hub_server import serve_hub

ADDRESS = "hf://org/bundle"
ASK = ("--chat", "--prompt", "Hello", "--max-new-tokens", 5)


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "home") as hub:
        yield hub


@functools.cache
def packed(pipeline=2, tensor=2):
    folder = scratch_folder() / "packed"
    assert shardc("pack", exported(pipeline=pipeline, tensor=tensor), "-o", folder).exit_code == 0
    (folder / "notes.txt").write_text("not for anyone else")
    return folder


def pushed(folder, address=ADDRESS, *flags):
    result = shardc("push", folder, address, *flags)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def names(hub, revision="main"):
    return set(hub.revisions["org/bundle", revision][1]) - {".gitattributes"}


def test_a_pushed_bundle_is_private_and_runs_also_offline(hub):
    address, answer = pushed(packed()), shardc("run", packed(), *ASK).stdout
    assert address == f"{ADDRESS}@{hub.revisions['org/bundle', 'main'][0]}"
    assert hub.private == {"org/bundle"}
    assert names(hub) == {it.name for it in packed().iterdir()} - {"notes.txt"}
    assert shardc("run", ADDRESS, *ASK).stdout == answer
    hub.go_offline()
    with sharding.load(address) as model:
        assert model.chat([{"role": "user", "content": "Hello"}], max_new_tokens=5).text.strip() in answer


def test_only_the_files_of_a_hosts_own_devices_are_fetched(hub, tmp_path):
    pushed(packed())
    facts = json.loads(shardc("inspect", ADDRESS, "--json").stdout)
    assert set(hub.sent) == {"manifest.json"}
    assert facts["weights"] == json.loads(shardc("inspect", packed(), "--json").stdout)["weights"]
    assert shardc("pack", ADDRESS, "--devices", "2", "-o", tmp_path / "share").exit_code == 0
    assert {it for it in hub.sent if it.startswith("device")} == {"device2.vmfb", "device2.irpa"}
    assert "holds no weights for device 0" in shardc("push", tmp_path / "share", ADDRESS).stderr


def test_a_second_push_replaces_the_first_and_a_branch_leaves_it(hub):
    first = pushed(packed())
    pushed(packed(1, 1), f"{ADDRESS}@small")
    assert "device3.irpa" in names(hub) - names(hub, "small")
    pushed(packed(1, 1))
    assert names(hub) == names(hub, "small")
    assert len(json.loads(shardc("inspect", first, "--json").stdout)["stages"]) == 2


def test_a_bundle_without_weights_needs_them_on_the_hub_and_its_lock_has_their_commit(hub, tmp_path):
    assert "only on this machine" in shardc("push", exported(), ADDRESS).stderr
    commit = hub.publish("org/model", exported().with_name("checkpoint"))
    pushed(export(tmp_path, "hf://org/model"))
    assert shardc("run", ADDRESS, *ASK).stdout == shardc("run", exported(), *ASK).stdout
    assert f"identity    commit:{commit}" in shardc("inspect", ADDRESS).stdout
    shardc("plan", tmp_path / "plan.yaml", "--lock", tmp_path / "lock")
    tuned = hub.publish("org/model", write_checkpoint(tmp_path / "tuned", "llama", seed=1))
    result = shardc("plan", tmp_path / "plan.yaml", "--check", tmp_path / "lock")
    assert (result.exit_code, commit in result.stdout, tuned in result.stdout) == (1, True, True)


def test_nothing_is_made_public_or_overwritten_unasked(hub):
    pushed(packed(), ADDRESS, "--public")
    assert not hub.private
    hub.publish("org/model", exported().with_name("checkpoint"))
    before = dict(hub.revisions)
    for command, message in (
        (("push", packed(1, 1), ADDRESS), "exists and is public"),
        (("push", packed(), "hf://org/model", "--public"), "is not a bundle, so it is kept"),
        (("push", packed(), "org/bundle"), "is not the address of a repository"),
        (("run", "hf://org/model", *ASK), "is not a bundle: it has no manifest.json"),
        (("run", "hf://org/other", *ASK), "does not exist, or is private"),
    ):
        result = shardc(*command)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    hub.read_only = True
    assert "does not let you write" in shardc("push", packed(), "hf://org/new").stderr
    assert hub.revisions == before


def test_a_file_that_differs_from_the_manifest_is_refused(hub):
    pushed(packed(1, 1))
    files = hub.revisions["org/bundle", "main"][1]
    files["device0.irpa"] = files["device0.irpa"][:-1] + b"\1"
    assert "device0.irpa is damaged" in shardc("run", ADDRESS, *ASK).stderr


def test_inspect_describes_a_bundle():
    bundle = exported(pipeline=2, tensor=2)
    facts, whole = (json.loads(shardc("inspect", it, "--json").stdout) for it in (bundle, packed()))
    planned = json.loads(shardc("plan", bundle.with_name("plan.yaml"), "--json").stdout)["devices"]
    sizes = [device["weight_bytes"] for stage in facts["stages"] for device in stage["devices"]]
    assert sizes == [it["weight_bytes"] for it in planned]
    assert (facts["family"], facts["layers"], facts["packed"], whole["packed"]) == ("llama", 4, False, True)
    assert facts["weights"]["identity"] == whole["weights"]["identity"] != None  # noqa: E711
    assert "llama, 4 layers, float32" in shardc("inspect", packed()).stdout
