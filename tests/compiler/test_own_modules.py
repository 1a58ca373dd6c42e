import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import zoo
from tests.support.bundles import export
from tests.support.cli import SHARDC, shardc
from tests.support.manual import blocks
from tests.support.own import X, own_inputs, own_outputs, write_own
from tests.support.running import assert_close, run_forward
from tests.support.sweeps import swept

HEADS = {"*.qkv.*": {"split": 0, "parts": 3, "unit": 8}, "*.out.weight": {"split": 1, "unit": 8}}
WIDTHS = {"*.up.*": {"split": 0}, "*.down.weight": {"split": 1}}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        swept("Skips", {"parallel": {"pipeline": 3}}),
        ("Skips", {"parallel": {"tensor": 3}, "rules": HEADS | {"head.weight": {"split": 0}}}),
        ("Repeats", {}),
        ("Around", {"parallel": {"pipeline": 2}}),
        ("Beside", {"parallel": {"pipeline": 2}}),
        ("Mutating", {"parallel": {"pipeline": 2, "tensor": 2}, "rules": WIDTHS}),
        (
            "Library",
            {"parallel": {"tensor": 2}, "rules": {"*.convolve.*": {"split": 0}, "*.matrix": {"split": 0}}},
        ),
    ],
)
def test_one_bundle_serves_every_size(tmp_path, name, layout):
    model, config = write_own(tmp_path, name)
    bundle = export(tmp_path, "model.safetensors", "--allow-code", **config, **layout)
    for batch, length in [(1, 1), (3, 2), (2, 19), (1, 64)]:
        inputs = own_inputs(name, batch, length)
        got, wanted = run_forward(bundle, inputs), own_outputs(model, inputs)
        assert got.keys() == wanted.keys()
        for key in wanted:
            assert_close(got[key], wanted[key])
    result = shardc("verify", bundle, "--allow-code")
    assert result.exit_code == 0, result.output


def test_the_manuals_example(tmp_path):
    page = "docs/new-models.md"
    (tmp_path / "net.py").write_text(blocks(page, "python")[-1])
    (tmp_path / "net.yaml").write_text(*blocks(page, "yaml"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-ec", *blocks(page, "sh")]
    done = subprocess.run(command, cwd=tmp_path, env={**os.environ, "PATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("bundle/*.vmfb"))) == 4


def test_iree_run_module_runs_the_stages_from_the_original_file(tmp_path):
    model, config = write_own(tmp_path, "Plain")
    bundle = export(tmp_path, "model.safetensors", "--allow-code", **config, parallel={"pipeline": 2})
    inputs = own_inputs("Plain", 2, 5)
    np.save(tmp_path / "0.npy", inputs["x"].numpy())
    for stage in range(2):
        command = [
            Path(sys.executable).with_name("iree-run-module"),
            f"--module={bundle}/device{stage}.vmfb",
            "--parameters=model=model.safetensors",
            "--function=forward",
            f"--input=@{stage}.npy",
            f"--output=@{stage + 1}.npy",
        ]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert_close(torch.from_numpy(np.load(tmp_path / "2.npy")), own_outputs(model, inputs)["output"])


def test_a_gather_is_reported_with_the_weight_that_caused_it(tmp_path):
    model, config = write_own(tmp_path, "Plain")
    rules = {"*.up.*": {"split": 0}, "*.down.weight": {"split": 0}}
    bundle = export(
        tmp_path, "model.safetensors", "--allow-code", **config, parallel={"tensor": 2}, rules=rules
    )
    result = shardc("export", tmp_path / "plan.yaml", "-o", bundle, "--allow-code", "--json")
    assert "the split of `blocks.*.up.weight` makes the ranks gather in `Residual.forward`" in result.stderr
    assert json.loads(result.stdout)["collectives"] == [{"all_gather": 8}]
    inputs = own_inputs("Plain", 2, 5)
    assert_close(run_forward(bundle, inputs)["output"], own_outputs(model, inputs)["output"])


def write_net(folder, returned, before="import torch"):
    """A config, and a net.py whose fifth line returns the given expression."""
    write_own(folder, "Plain")
    (folder / "net.py").write_text(
        f"{before}\n"
        f"import runpy; Plain = runpy.run_path({zoo.__file__!r})['Plain']\n"
        "class Net(Plain):\n"
        "    def forward(self, x):\n"
        f"        return {returned}\n"
    )
    model = {"factory": "net.py:Net", "layers": "blocks", "inputs": X}
    (folder / "plan.yaml").write_text(json.dumps({"weights": "model.safetensors", "model": model}))


def test_an_operator_that_iree_cannot_lower_names_the_users_line(tmp_path):
    write_net(tmp_path, "torch.special.zeta(super().forward(x), x)")
    result = shardc("export", tmp_path / "plan.yaml", "-o", tmp_path / "bundle", "--allow-code")
    assert result.exit_code == 2
    assert "cannot export `Net.forward`: IREE cannot compile `special_zeta`" in result.stderr
    assert f"--> {tmp_path / 'net.py'}:5" in result.stderr
    assert not (tmp_path / "bundle").exists()


def test_what_a_factorys_child_prints_stays_out_of_the_document(tmp_path):
    write_net(tmp_path, "super().forward(x)", before="import os; os.system('echo from a child')")
    command = [SHARDC, "plan", tmp_path / "plan.yaml", "--allow-code", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(json.loads(done.stdout)["devices"]) == 1
    assert "from a child" in done.stderr


def test_verify_refuses_a_module_whose_outputs_have_other_names(tmp_path):
    write_net(tmp_path, "super().forward(x)")
    assert shardc("export", tmp_path / "plan.yaml", "-o", tmp_path / "bundle", "--allow-code").exit_code == 0
    write_net(tmp_path, "{'y': super().forward(x) * 1000}")
    result = shardc("verify", tmp_path / "bundle", "--allow-code")
    assert (result.exit_code, "now returns ['y'], but the bundle" in result.stderr) == (2, True)
