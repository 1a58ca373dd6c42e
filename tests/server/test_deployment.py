"""The commands of action.yml and of deploy/, from a config to an answer."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from sharding.runtime.server.app import Policy
from sharding.runtime.server.serving import FAREWELL_SECONDS, UNLOAD_SECONDS
from tests.server.clients import KEY, client_of, fetch
from tests.support import deployment
from tests.support.bundles import exported
from tests.support.cli import SHARDC, shardc
from tests.support.manual import ROOT
from tests.support.processes import PATIENCE, started

CONFIG, LOCK = "-a $(config).yaml", "its lock"


def run_action(folder, **given):
    """Its scripts after the installation, as a runner starts them. Gives the status and the summary."""
    action = deployment.action()
    values = {f"inputs.{name}": given.get(name, it.get("default")) for name, it in action["inputs"].items()}
    values["runner.temp"] = str(folder)
    (summary := folder / "summary.md").write_text("")
    runner = {
        "PATH": f"{Path(SHARDC).parent}:{os.environ['PATH']}",
        "RUNNER_TEMP": str(folder),
        "GITHUB_ACTION_PATH": str(ROOT),
        "GITHUB_OUTPUT": str(folder / "outputs"),
        "GITHUB_STEP_SUMMARY": str(summary),
        "SHARDC_CACHE": os.environ["SHARDC_CACHE"],  # as if it had been restored
    }
    for step in action["runs"]["steps"]:
        if "run" in step and step["id"] != "install":
            own = {
                key: re.sub(r"\$\{\{ (\S+) }}", lambda it: values[it[1]], text)
                for key, text in step["env"].items()
            }
            command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            if status := subprocess.run(command, cwd=folder, env=os.environ | own | runner).returncode:
                break
    return status, summary.read_text()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = shutil.copytree(exported().parent, tmp_path_factory.mktemp("action") / "repository")
    assert (
        shardc("plan", (folder / "plan.yaml").rename(folder / CONFIG), "--lock", folder / LOCK).exit_code == 0
    )
    status, summary = run_action(folder, config=CONFIG, lock=LOCK)
    assert (status, "device" in summary) == (0, True)
    return folder


def test_the_action_packs_a_bundle_that_verifies_by_itself_and_fails_once_the_plan_moves(repository):
    assert json.loads(shardc("inspect", repository / "packed", "--json").stdout)["reference"]
    assert re.fullmatch(r"key=\w{64}\nbundle=.*/bundle\n", (repository / "outputs").read_text())
    (repository / "moved.yaml").write_text(
        (repository / CONFIG).read_text().replace("tensor: 1", "tensor: 3")
    )
    status, summary = run_action(repository, config="moved.yaml", lock=LOCK, output="other")
    assert (status, "error: " in summary, (repository / "other").exists()) == (1, True, False)
    assert all(line.startswith("    ") for line in summary.splitlines()[2:])


@pytest.mark.parametrize("name", deployment.serve_arguments())
def test_each_service_answers_and_ends_as_its_file_expects(repository, tmp_path, name):
    (model := tmp_path / "model").symlink_to(shutil.copytree(repository / "packed", tmp_path / "copy/model"))
    local = {"/model": model, "/srv/model": model, "0.0.0.0": "127.0.0.1"}
    arguments = [local.get(it, it) for it in deployment.serve_arguments()[name]]
    with started(SHARDC, *arguments, "--port", 0, env={"SHARDC_API_KEY": KEY}) as server:
        url = next(
            found for line in server.stderr if (found := re.search(r"serving .* at ([^\s\"]+)", line))
        )[1]
        with client_of(url) as client:
            probe = deployment.pod()["containers"][0]["readinessProbe"]["httpGet"]["path"]
            assert fetch(client, probe, headers={})[0] == 200
            assert client.responses.create(
                model="model", input="Hello", max_output_tokens=2
            ).usage.output_tokens
        server.send_signal(signal.SIGTERM)
        assert server.wait(PATIENCE) == int(deployment.unit()["SuccessExitStatus"])


def test_each_supervisor_waits_for_the_server_to_drain():
    longest, pod = Policy.shutdown_seconds + FAREWELL_SECONDS + UNLOAD_SECONDS, deployment.pod()
    pause = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert longest < min(
        pod["terminationGracePeriodSeconds"] - pause, int(deployment.unit()["TimeoutStopSec"])
    )
