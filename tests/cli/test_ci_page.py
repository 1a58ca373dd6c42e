"""The commands of docs/ci.md, as they stand there."""

import shlex
import shutil
from pathlib import Path

import yaml

from tests.support.bundles import exported
from tests.support.cli import shardc
from tests.support.manual import blocks


def statuses(commands):
    return [shardc(*shlex.split(it, comments=True)[1:]).exit_code for it in commands]


def test_the_workflow_passes_until_the_plan_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(exported(pipeline=2).parent, "deploy")
    config = Path("deploy/plan.yaml").rename("deploy/model.yaml")
    steps = yaml.safe_load(blocks("docs/ci.md", "yaml")[0])["jobs"]["export"]["steps"]
    commands = [step["run"] for step in steps if step.get("run", "").startswith("shardc")]
    assert statuses([*blocks("docs/ci.md", "sh"), *commands]) == [0, 0, 0, 0]
    assert all(Path(it).exists() for it in steps[-1]["with"]["path"].split())
    config.write_text(config.read_text().replace("tensor: 1", "tensor: 3"))
    assert statuses(commands[:1]) == [1]
