import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from sharding.compiler.iree.driver import Compiler
from sharding.compiler.iree.module_builder import FLAGS
from tests.support.bundles import exported
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import SHARDC, shardc
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.support.sparse import write_sparse_llama


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def export_again(folder, *flags, **changes):
    config = yaml.safe_load((folder / "plan.yaml").read_text()) | changes
    (folder / "plan.yaml").write_text(yaml.safe_dump(config))
    result = shardc("export", folder / "plan.yaml", "-o", folder / "bundle", "--json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def project(tmp_path):
    """A checkpoint, a config of two stages, and their bundle."""
    return shutil.copytree(exported(pipeline=2).parent, tmp_path / "project")


@pytest.fixture
def compilations(monkeypatch):
    """The flags of every run of the compiler."""
    seen, run = [], Compiler.run
    monkeypatch.setattr(Compiler, "run", lambda self, *given: seen.append(given[1]) or run(self, *given))
    return seen


def test_a_bundle_holds_no_weights_and_none_are_read_or_changed(tmp_path):
    checkpoint = write_sparse_llama(tmp_path / "8B", "8B")
    before = {path: path.stat() for path in checkpoint.iterdir()}
    (tmp_path / "plan.yaml").write_text("weights: 8B\nparallel: {pipeline: 2, tensor: 4}\n")
    summary = export_again(tmp_path)
    assert summary["compiled"] == 2  # four ranks with equal shapes share one module
    assert summary["collectives"] == [{"all_reduce": 33}, {"all_gather": 2, "all_reduce": 32}]
    files = contents(tmp_path / "bundle")
    assert files.keys() == {"manifest.json", *(f"device{id}.vmfb" for id in range(8))}
    assert sum(map(len, files.values())) < 2_000_000
    assert {path: (it.st_mtime_ns, it.st_blocks) for path, it in before.items()} == {
        path: (path.stat().st_mtime_ns, path.stat().st_blocks) for path in checkpoint.iterdir()
    }


def test_the_compilers_checks_between_passes_hold_and_change_no_module(project, compilations):
    before = contents(project / "bundle")
    assert export_again(project, compiler_flags=["--verify=true"])["compiled"] == 2
    assert not any("--verify=false" in flags for flags in compilations)
    after = contents(project / "bundle")
    assert {name for name in before if before[name] != after[name]} == {"manifest.json"}


def test_an_unchanged_export_compiles_nothing_and_imports_no_torch(project):
    before = contents(project / "bundle")
    command = [sys.executable, "-X", "importtime", SHARDC, "export", "plan.yaml", "-o", "bundle", "--json"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"torch", "iree.compiler.ir"}
    assert json.loads(done.stdout)["compiled"] == 0
    assert contents(project / "bundle") == before


def test_weights_and_limits_are_no_part_of_a_module(project):
    write_checkpoint(project / "tuned", "llama", seed=1)
    assert export_again(project, weights="tuned", limits={"batch": 2, "context": 99})["compiled"] == 0
    assert_generates_as_transformers(project / "bundle", project / "tuned", prompts_of(5))


def test_a_changed_setting_is_compiled_in(project):
    settings = json.loads((project / "checkpoint/config.json").read_text())
    (project / "checkpoint/config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.3}))
    assert export_again(project)["compiled"] == 2
    assert_generates_as_transformers(project / "bundle", project / "checkpoint", prompts_of(5))


def test_a_changed_stage_compiles_alone(project):
    first, second = json.loads((project / "bundle/manifest.json").read_text())["stages"]
    stages = [
        {"layers": "{}-{}".format(*it["layers"]), "devices": [at]} for at, it in enumerate((first, second))
    ]
    stages[1]["compiler_flags"] = ["--iree-llvmcpu-stack-allocation-limit=65536"]
    (project / "plan.yaml").write_text(yaml.safe_dump({"weights": "checkpoint", "stages": stages}))
    assert export_again(project)["compiled"] == 1


def test_middle_stages_share_their_code_and_keep_their_own_weights(tmp_path, compilations):
    write_checkpoint(tmp_path / "checkpoint", "llama", num_hidden_layers=5)
    (tmp_path / "plan.yaml").write_text("weights: checkpoint\nparallel: {pipeline: 5}\n")
    assert export_again(tmp_path, "--no-cache")["compiled"] == 5
    assert sum("--compile-to=hal" in flags for flags in compilations) == 3
    assert_generates_as_transformers(tmp_path / "bundle", tmp_path / "checkpoint", prompts_of(5, 9))


def test_damaged_cache_entries_are_made_again(project, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDC_CACHE", str(tmp_path / "cache"))
    export_again(project, parallel={})
    before = contents(project / "bundle")
    for entry in (tmp_path / "cache").rglob("*.entry"):
        entry.write_bytes(entry.read_bytes()[:-7] + b"damaged")
    assert export_again(project)["compiled"] == 1
    assert contents(project / "bundle") == before


@pytest.mark.sweep
def test_the_same_inputs_give_the_same_bytes_anywhere(tmp_path):
    original = exported(pipeline=2, tensor=2)
    elsewhere = shutil.copytree(original.parent, tmp_path / "a folder/ünter", ignore=lambda *_: ["bundle"])
    command = [
        SHARDC,
        "export",
        elsewhere / "plan.yaml",
        "-o",
        elsewhere / "bundle",
        "--no-cache",
        "--jobs",
        "1",
    ]
    subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "12345"}, check=True, capture_output=True)
    assert contents(elsewhere / "bundle") == contents(original)
    for path in (tmp_path, original.parent, sys.prefix, os.getcwd()):
        assert not any(str(path).encode() in data for data in contents(elsewhere / "bundle").values())


def test_a_layer_is_written_once_and_copies_neither_weights_nor_cache(project):
    export_again(project, "--emit-mlir")
    text = (project / "bundle/device0.mlir").read_text()
    assert text.count("util.func private @layer") == 1
    assert text.count("util.call @layer") == 2
    flags = json.loads((project / "bundle/manifest.json").read_text())["stages"][0]["target"]["flags"]
    with Compiler(1) as compiler:
        scheduled = compiler.run(text.encode(), [*FLAGS, *flags, "--compile-to=stream"], "device 0").decode()
    assert "stream.cmd.dispatch" in scheduled
    assert "stream.cmd.copy" not in scheduled


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"memory": "1KiB"}, 1, "budget"),
        ({"target": "cuda:sm_99"}, 2, "sm_99"),
        ({"weights": "gone"}, 2, "plan.yaml:"),
    ],
)
def test_a_refused_export_compiles_nothing_and_keeps_the_old_bundle(
    project, compilations, change, status, message
):
    before = contents(project / "bundle")
    (project / "plan.yaml").write_text(yaml.safe_dump({"weights": "checkpoint", **change}))
    result = shardc("export", project / "plan.yaml", "-o", project / "bundle")
    assert (result.exit_code, compilations) == (status, [])
    assert message in result.stderr
    assert contents(project / "bundle") == before


@pytest.mark.parametrize("output", ["checkpoint", "checkpoint/bundle", "."])
def test_the_inputs_are_never_written_to(project, output):
    before = contents(project / "checkpoint")
    assert shardc("export", project / "plan.yaml", "-o", project / output).exit_code == 2
    assert contents(project / "checkpoint") == before
