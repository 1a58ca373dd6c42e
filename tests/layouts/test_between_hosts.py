"""MPI, and a stage's all-reduce between hosts."""

import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.support.bundles import export, exported, scratch_folder
from tests.support.cli import shardc
from tests.support.forked import run_forked
from tests.support.processes import PATIENCE, mpiexec
from tests.support.running import assert_close

ASKED = [
    "--tokens",
    ",".join(map(str, range(3, 90))),
    "--tokens",
    "7",
    "--max-new-tokens",
    "4",
    "--ignore-eos",
]


@pytest.fixture(scope="module")
def three_ranks():
    """On two hosts, one has two of them."""
    weights = exported("llama").with_name("checkpoint")
    return export(scratch_folder(), weights, parallel={"tensor": 3})


def assert_as_in_one_process(bundle, folder):
    assert shardc("run", bundle, *ASKED, "--outputs", folder / "one").exit_code == 0
    one, many = load_file(folder / "one"), load_file(folder / "many")
    assert torch.equal(one["tokens"], many["tokens"])
    assert_close(many["logits"], one["logits"], 1e-5)


def test_under_mpi_the_module_reduces_by_itself(three_ranks, tmp_path, monkeypatch):
    spoiling = (
        "from sharding.runtime.device.collectives import Collectives\nCollectives._serve = lambda *_: 1 / 0\n"
    )
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif 'run' in sys.orig_argv:\n exec({spoiling!r})\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with mpiexec(3, "run", three_ranks, *ASKED, "--outputs", tmp_path / "many", hosts=2) as launcher:
        _, stderr = launcher.communicate(timeout=PATIENCE)
    assert launcher.returncode == 0, stderr
    assert_as_in_one_process(three_ranks, tmp_path)


def test_under_gloo(three_ranks, tmp_path):
    results = run_forked(tmp_path, [three_ranks] * 3, *ASKED, "--outputs", tmp_path / "many", hosts=2)
    assert [status for status, *_ in results] == [0] * 3, results
    assert_as_in_one_process(three_ranks, tmp_path)


@pytest.mark.sweep
def test_stages_and_expert_devices_under_mpi(experts_apart, tmp_path):
    with mpiexec(6, "run", experts_apart, *ASKED, "--outputs", tmp_path / "many", hosts=2) as launcher:
        _, stderr = launcher.communicate(timeout=PATIENCE)
    assert launcher.returncode == 0, stderr
    assert_as_in_one_process(experts_apart, tmp_path)


def test_a_bad_request_ends_all_with_its_status(three_ranks):
    with mpiexec(3, "run", three_ranks, "--tokens", "500", hosts=3) as launcher:
        _, stderr = launcher.communicate(timeout=PATIENCE)
    assert (launcher.returncode, "error: token 500" in stderr) == (2, True), stderr


@pytest.mark.sweep
def test_a_rank_that_falls_silent_is_named(three_ranks):
    asked = [*["--prompt", "a"] * 40, "--max-new-tokens", "255", "--ignore-eos"]
    with mpiexec(3, "run", three_ranks, *asked, hosts=3) as launcher:
        assert launcher.stdout.read(1)
        (victim,) = (it for it in launcher.children(recursive=True) if it.environ().get("PMI_RANK") == "2")
        victim.send_signal(signal.SIGSTOP)
        _, stderr = launcher.communicate(timeout=PATIENCE)
    assert launcher.returncode != 0
    assert "error: MPI's rank 2 (device 2) has been silent for" in stderr


@pytest.mark.parametrize(
    ("size", "variables", "message"),
    [("2", {}, "start it with `-n 3`"), ("3", {"MPI4PY_LIBMPI": "/nowhere"}, "MPI cannot be loaded")],
)
def test_refusals(three_ranks, size, variables, message):
    result = shardc("run", three_ranks, "--tokens", "1", env={"PMI_RANK": "0", "PMI_SIZE": size, **variables})
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
