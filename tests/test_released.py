"""What earlier releases wrote still opens, and gives the same numbers. scripts/freeze-release wrote it."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from sharding.bundle import open_bundle
from tests.support.cli import shardc
from tests.support.running import assert_close

RELEASES = sorted(path.parent for path in (Path(__file__).parent / "released").glob("*/*.lock"))
BUNDLES = [
    pytest.param(path.parent.parent, path.parent.name, id=f"{path.parent.parent.name}-{path.parent.name}")
    for release in RELEASES
    for path in sorted(release.glob("*/manifest.json"))
]
UPGRADED = ("1-decoder", "1-packed", "1-own", "2-hybrid", "2-translator")
PROMPTS = ("--tokens", ",".join(map(str, range(5, 24))), "--tokens", "9,8,7")


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def run(release, name, bundle):
    request = (*PROMPTS, "--max-new-tokens", 4, "--ignore-eos")
    if name == "own":
        request = ("--inputs", release / "own-inputs.safetensors")
    if name == "image":
        request = ("--prompt", "What is it?", "--image", release / "image.png", *request[len(PROMPTS) :])
    return shardc("run", release / bundle, *request, "--outputs", release / "now.safetensors")


def assert_same_numbers(release, name, bundle):
    result = run(release, name, bundle)
    assert result.exit_code == 0, result.output
    now, then = (load_file(release / f"{it}.safetensors") for it in ("now", name))
    assert now.keys() == then.keys()
    for key in then:
        assert_close(now[key], then[key], 1e-5)


@pytest.mark.parametrize(("release", "name"), BUNDLES, indirect=["release"])
def test_a_released_bundle_gives_the_same_numbers(release, name):
    assert_same_numbers(release, name, name)


@pytest.mark.parametrize(
    ("release", "name"), [it for it in BUNDLES if it.values[1] != "packed"], indirect=["release"]
)
def test_a_released_bundle_verifies_and_packs(release, name):
    result = shardc("verify", release / name, "--allow-code")
    assert result.exit_code == 0, result.output
    assert shardc("pack", release / name, "-o", release / "repacked").exit_code == 0
    assert_same_numbers(release, name, "repacked")


def test_a_released_config_plans_as_its_lock_says(release):
    result = shardc("plan", release / "every-key.yaml", "--check", release / "every-key.lock")
    assert result.exit_code == 0, result.output


def test_a_setting_that_a_bundle_did_not_record_is_not_compared(release):
    path = release / "decoder/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["model"]["settings"]["mlp_bias"]
    path.write_text(json.dumps(manifest))
    assert_same_numbers(release, "decoder", "decoder")


def placements_of(bundle):
    return [
        (device.id, {it.pieces for it in device.parameters}, [it.shape for it in device.caches])
        for device in open_bundle(bundle).manifest.devices
    ]


def from_another_iree(bundle):
    """Its modules go too, so that nothing can be taken over from them."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    (bundle / "manifest.json").write_text(json.dumps(manifest | {"iree": "3.9.0"}))
    for module in bundle.glob("*.vmfb"):
        module.unlink()


@pytest.mark.parametrize(
    ("release", "name"), [it for it in BUNDLES if it.id in UPGRADED], indirect=["release"]
)
def test_a_bundle_from_another_iree_runs_again_after_an_upgrade(release, name):
    for config in release.glob("*.yaml"):
        config.unlink()
    before = open_bundle(release / name).manifest
    for source, target in ((name, "elsewhere/second"), ("elsewhere/second", "third")):
        from_another_iree(release / source)
        refused = run(release, name, source)
        assert (refused.exit_code, "`shardc upgrade DIR -o DIR2`" in refused.stderr) == (2, True)
        result = shardc("upgrade", release / source, "-o", release / target, "--allow-code")
        assert result.exit_code == 0, result.output
        assert_same_numbers(release, name, target)
        assert placements_of(release / target) == placements_of(release / name)
    after = open_bundle(release / "third").manifest
    assert [it.target for it in after.stages] == [it.target for it in before.stages]
    assert after.limits.items() >= before.limits.items()
    assert (after.files, after.weights.fingerprint) == (before.files, before.weights.fingerprint)
