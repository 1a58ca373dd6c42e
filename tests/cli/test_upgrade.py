import json
import shutil

import pytest

from tests.support.bundles import export, exported
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.quantized import write_quantized
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.test_released import RELEASES


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def upgrade(bundle, *flags):
    result = shardc("upgrade", bundle, "-o", bundle.with_name("upgraded"), *flags)
    assert result.exit_code == 0, result.output
    return bundle.with_name("upgraded")


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(exported(pipeline=2, tensor=2).parent, tmp_path / "project")


def test_a_bundle_rebuilds_itself_without_its_config_or_its_checkpoint(project):
    shutil.rmtree(project / "checkpoint")
    (project / "plan.yaml").unlink()
    assert contents(upgrade(project / "bundle")) == contents(project / "bundle")


def test_packed_words_fused_sections_and_the_order_of_rules_survive(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", "phi3", num_hidden_layers=1, intermediate_size=80)
    write_quantized(plain, tmp_path, "int4-group", group=8)
    rules = {"model.*.gate_up_proj.weight": "replicate", "*.gate_up_proj.weight": {"split": 0, "parts": 2}}
    bundle = export(tmp_path, "quantized", parallel={"tensor": 2}, rules=rules)
    assert list(json.loads((bundle / "manifest.json").read_text())["config"]["rules"]) == list(rules)
    assert contents(upgrade(bundle)) == contents(bundle)


def test_one_hosts_share_stays_that_share(project):
    assert shardc("pack", project / "bundle", "-o", project / "share", "--devices", "2-3").exit_code == 0
    shutil.rmtree(project / "checkpoint")
    before, after = contents(project / "share"), contents(upgrade(project / "share"))
    assert after.keys() == before.keys()
    assert after["manifest.json"] == before["manifest.json"]


def test_weights_that_moved_are_recorded(project):
    (project / "checkpoint").rename(project / "moved")
    upgraded = upgrade(project / "bundle", "--weights", project / "moved")
    assert_generates_as_transformers(upgraded, project / "moved", prompts_of(5))


@pytest.mark.parametrize("output", ["bundle", "checkpoint", "checkpoint/new"])
def test_the_inputs_are_never_written_to(project, output):
    result = shardc("upgrade", project / "bundle", "-o", project / output)
    assert (result.exit_code, "which is an input" in result.stderr) == (2, True)


@pytest.mark.parametrize(("name", "hint"), [("own", "--allow-code"), ("decoder", "--weights")])
def test_what_an_old_bundle_needs_is_named(tmp_path, name, hint):
    bundle = shutil.copytree(RELEASES[0] / name, tmp_path / name)
    result = shardc("upgrade", bundle, "-o", tmp_path / "new")
    assert (result.exit_code, hint in result.stderr, (tmp_path / "new").exists()) == (2, True, False)
