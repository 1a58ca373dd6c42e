"""One device in each process, on loopback."""

import json
import shutil
import signal

import psutil
import pytest

from sharding.bundle import open_bundle
from sharding.runtime.hosting import Setup
from sharding.runtime.run_command import Asked, complete
from tests.support.bundles import exported
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.forked import run_forked
from tests.support.processes import PATIENCE, free_port, torchrun

BATCH = ["--prompt", "A long prompt. " * 9, "--prompt", "b", "--prompt", "cd", "--max-new-tokens", "4"]


@pytest.fixture(scope="module")
def bundle():
    return exported("llama", pipeline=2, tensor=2)


def pack_shares(bundle, folder, *second_options):
    for name, options in {"a": ["--devices", "0,1"], "b": ["--devices", "2,3", *second_options]}.items():
        assert shardc("pack", bundle, "-o", folder / name, *options).exit_code == 0
    return [folder / name for name in "aabb"]


def test_torchrun_gives_the_results_of_one_process(bundle, tmp_path):
    # With a thread for each device, both keep their stages busy with the same calls.
    asked = [bundle, *BATCH, "--json", "--device", "local-sync", "--outputs"]
    alone = shardc("run", *asked, tmp_path / "one")
    with torchrun(4, "run", *asked, tmp_path / "four") as agent:
        stdout, stderr = agent.communicate(timeout=PATIENCE)
    assert agent.returncode == 0, stderr
    assert json.loads(stdout)["text"] == json.loads(alone.stdout)["text"]
    assert (tmp_path / "four").read_bytes() == (tmp_path / "one").read_bytes()


def test_when_a_rank_is_killed_the_others_end_and_name_it(bundle):
    with torchrun(
        4, "run", bundle, *["--prompt", "a"] * 4, "--max-new-tokens", "255", "--ignore-eos"
    ) as agent:
        assert agent.stdout.read(1)
        (victim,) = (process for process in agent.children() if process.environ()["RANK"] == "2")
        victim.send_signal(signal.SIGKILL)
        _, stderr = agent.communicate(timeout=PATIENCE)
    assert agent.returncode != 0
    assert stderr.count("error: torchrun's rank 2 (device 2) died") == 3, stderr


def test_each_process_needs_only_its_share_and_only_the_first_prints(bundle, tmp_path):
    first, *others = run_forked(tmp_path, pack_shares(bundle, tmp_path), *BATCH, hosts=2)
    assert first[:2] == (0, shardc("run", bundle, *BATCH).stdout)
    assert others == [(0, "", "")] * 3


@pytest.mark.parametrize("frozen", [0, 3])
def test_a_rank_that_falls_silent_is_named(bundle, tmp_path, frozen):
    results = run_forked(tmp_path, [bundle] * 4, *BATCH, frozen=frozen)
    del results[frozen]
    for status, _, stderr in results:
        assert status == 3
        assert f"error: torchrun's rank {frozen} (device {frozen}) has been silent for" in stderr


def test_a_bad_request_ends_all_with_one_json_document(bundle, tmp_path):
    results = run_forked(tmp_path, [bundle] * 4, "--tokens", "500", "--json")
    assert [(status, "token 500" in stderr) for status, _, stderr in results] == [(2, True)] * 4
    assert json.loads("".join(stdout for _, stdout, _ in results))["error"]["status"] == 2


def test_ranks_with_different_bundles_or_weights_refuse_to_work_together(bundle, tmp_path):
    other = shutil.copytree(bundle.parent, tmp_path / "other") / "bundle"
    (other / "manifest.json").write_text(
        (bundle / "manifest.json").read_text().replace('"batch": 4', '"batch": 3')
    )
    shares = pack_shares(bundle, tmp_path, "--weights", write_checkpoint(tmp_path / "tuned", "llama", seed=1))
    for folders, message in [
        ([bundle, bundle, bundle, other], "ranks 0 and 3 hold different bundles"),
        (shares, "ranks 0 and 2 hold different weights"),
    ]:
        results = run_forked(tmp_path, folders, "--tokens", "1")
        assert [(status, message in stderr) for status, _, stderr in results] == [(2, True)] * 4, results


def test_a_wrong_world_size_is_refused(bundle):
    world = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
    result = shardc("run", bundle, "--tokens", "1", env=world | {"MASTER_PORT": free_port()})
    assert result.exit_code == 2
    assert "the world size is 3, but the bundle has 4 devices" in result.stderr


def test_without_torchrun_no_socket_is_open(bundle):
    before, during = psutil.Process().net_connections("inet"), []
    complete(
        Setup(open_bundle(bundle)),
        lambda: ["a"],
        Asked(max_new_tokens=2),
        show=lambda _: during.append(psutil.Process().net_connections("inet")),
    )
    assert during
    assert all(set(connections) <= set(before) for connections in during)
