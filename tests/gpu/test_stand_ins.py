"""Bundles on IREE's CUDA and HIP drivers, over stand-ins that enforce rules but compute nothing."""

import functools
import re
import sys
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from sharding.runtime.device.upload import READERS
from tests.gpu.machines import LIBRARIES, SHARDC, Machine, libraries
from tests.runtime.handmade import inputs, write_bundle
from tests.support.bundles import export, scratch_folder
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import LOOPBACK, free_port
from tests.support.sweeps import swept

LAYERS = 4
SLURM = {"PMI_SIZE": "2", "OMPI_COMM_WORLD_SIZE": "2", "MPIEXEC_HOSTNAME": "node", "SLURM_NTASKS": "2"}
THROUGH_THE_HOST = "warning: collectives go through the host, which is slow: "

both_vendors = pytest.mark.parametrize("target", LIBRARIES)


@functools.cache
def bundle_of(target, pipeline=1, tensor=1):
    """Its ranks have equal shapes, and so share their code."""
    folder, sizes = scratch_folder(), {"vocab_size": 128, "num_key_value_heads": 2, "num_attention_heads": 4}
    write_checkpoint(
        folder / "checkpoint", "llama", dtype="bfloat16", hidden_size=64, intermediate_size=64, **sizes
    )
    parallel = {"pipeline": pipeline, "tensor": tensor}
    return export(folder, "checkpoint", target=target, dtype="bfloat16", parallel=parallel)


def asking(bundle, tokens=3):
    return [
        "run",
        bundle,
        "--tokens",
        "1,2,3,4,5,6",
        "--tokens",
        "7",
        "--max-new-tokens",
        tokens,
        "--ignore-eos",
    ]


def warnings_of(run):
    return [line for line in run.stderr.splitlines() if line.startswith("warning")]


@both_vendors
def test_a_decode_step_waits_once_and_allocates_nothing(target):
    machine = Machine(target, **SLURM)
    short, long = (machine.shardc(*asking(bundle_of(target), tokens)).ended_well() for tokens in (3, 43))
    names = [words[1] for _, words in long.calls if words[0] == "launch"]
    *_, before, last = (at for at, name in enumerate(names) if name.startswith("attend_decode"))
    assert last - before == 8  # for a layer; a long context has one more, which joins the parts of attention
    assert long.count("launch") - short.count("launch") > 40 * 8 * LAYERS
    assert long.count("wait") - short.count("wait") == 40
    assert [long.count(it) for it in ("allocate", "pin")] == [short.count(it) for it in ("allocate", "pin")]
    assert warnings_of(long) == []


@pytest.mark.parametrize("target", ["h100", swept("mi300x")])
def test_four_devices_on_two_cards_keep_each_stages_collectives_there(target):
    run = Machine(target, 2).shardc(*asking(bundle_of(target, 2, 2))).ended_well()
    assert run.by_card("connect") == run.by_card("disconnect") == {0: 2, 1: 2}
    assert run.by_card("all_reduce")[0] == run.by_card("all_reduce")[1] > 3 * 2 * LAYERS
    assert warnings_of(run) == []


def test_with_nccl_each_card_waits_once_a_step():
    machine = Machine("h100", 2, **SLURM)
    short, long = (
        machine.shardc(*asking(bundle_of("h100", 1, 2), tokens)).ended_well() for tokens in (3, 23)
    )
    assert long.by_card("wait") - short.by_card("wait") == {0: 20, 1: 20}
    assert long.by_card("all_reduce") - short.by_card("all_reduce") == dict.fromkeys(
        (0, 1), 20 * (2 * LAYERS + 1)
    )
    assert long.count("all_gather") - short.count("all_gather") == 2 * 2 * 20
    assert (long.count("free"), long.count("unpin")) == (long.count("allocate"), long.count("pin"))


@pytest.mark.parametrize(
    ("target", "machine", "flags", "reason"),
    [
        ("mi300x", {"cards": 1}, [], "RCCL needs a card for each of a stage's 2 ranks"),
        ("h100", {"cards": 2}, ["--device", "cuda://1"], "NCCL needs a card for each of a stage's 2 ranks"),
        ("mi300x", {"cards": 2, "nccl": False}, [], "librccl.so.1 was not found"),
        ("h100", {"cards": 2, "STAND_IN_NO_LINK": "1"}, [], "NCCL could not join the cards: "),
    ],
)
def test_otherwise_one_line_says_why_they_go_through_the_host(target, machine, flags, reason):
    run = Machine(target, **machine).shardc(*asking(bundle_of(target, 2, 2)), *flags).ended_well()
    (warning,) = warnings_of(run)
    assert warning.startswith(THROUGH_THE_HOST + reason)
    assert run.count("all_reduce") == 0


def test_nccl_is_found_where_pip_puts_it():
    machine = Machine("h100", 2, nccl=False)
    location = libraries("h100")[1].parents[3]
    machine.variables["PYTHONPATH"] = f"{location}:{machine.variables.get('PYTHONPATH', '')}"
    assert machine.shardc(*asking(bundle_of("h100", 1, 2))).ended_well().count("connect") == 2


def test_under_torchrun():
    options = ["--nproc-per-node=4", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    torchrun, machine = Path(sys.executable).with_name("torchrun"), Machine("mi300x", 4, **LOOPBACK, **SLURM)
    run = machine.run(torchrun, *options, *SHARDC, *asking(bundle_of("mi300x", 2, 2))).ended_well()
    assert run.by_card("connect") == run.by_card("disconnect") == dict.fromkeys(range(4), 1)
    assert set(run.by_card("all_reduce")) == set(range(4))


@pytest.mark.parametrize(("cards", "connections"), [("01", 2), ("11", 0)])
def test_under_srun_where_each_task_sees_one_card_as_its_first(cards, connections):
    step = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [
        {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task), "STAND_IN_CARDS": card}
        for task, card in enumerate(cards)
    ]
    run = Machine("h100", **SLURM, **LOOPBACK, **step).shardc(
        *asking(bundle_of("h100", 1, 2)), processes=tasks
    )
    assert run.ended_well().count("connect") == connections
    assert len(warnings_of(run)) == (not connections)
    assert len(run.stdout.splitlines()) == 2  # only the first task prints the two rows


DROPPING_ELSEWHERE = """
import threading, numpy as np
from sharding.runtime.device.hal import DeviceBinding, Hardware
card = Hardware(DeviceBinding("cuda", "card"))
with card.current():
    read = [card.peek(card.upload(np.ones(size)), np.dtype(float)) for size in (8, 8000)]
    del card
dropping = threading.Thread(target=read.clear)
dropping.start()
dropping.join()
"""


def test_what_is_read_from_a_card_may_be_dropped_on_any_thread():
    assert Machine("h100").run(sys.executable, "-c", DROPPING_ELSEWHERE).ended_well().count("unpin") >= 2


def test_verify_breaks_no_rule_and_sees_that_nothing_was_computed():
    run = Machine("h100", 2).shardc("verify", bundle_of("h100", 2, 2))
    assert (run.status, run.broken_rules) == (1, []), run.stderr
    assert run.count("all_reduce")


def test_a_module_of_the_first_release_runs_on_threads(tmp_path):
    write_bundle(tmp_path, driver="cuda")
    save_file(inputs(), tmp_path / "in")
    (folder,) = (it.parent for it in tmp_path.rglob("manifest.json"))
    run = Machine("h100", 2).shardc("run", folder, "--inputs", tmp_path / "in", "--outputs", tmp_path / "out")
    assert set(run.ended_well().by_card("launch")) == {0, 1}
    assert "`shardc upgrade`" in warnings_of(run)[0]


@pytest.mark.parametrize(
    ("variables", "flags", "status", "message"),
    [
        (
            {"STAND_IN_BYTES": "100000"},
            [],
            3,
            "cannot load device 0 (target `cuda:sm_90`) on cuda: it is out of memory",
        ),
        ({"STAND_IN_BYTES": "400000"}, [], 3, "device 0 failed in `step`: it is out of memory"),
        ({"STAND_IN_OTHER_CARD": "1"}, [], 3, "hint: set `target` to the card that runs it"),
        ({"STAND_IN_CARDS": ""}, [], 3, "but this machine has no cuda device"),
        ({}, ["--device", "cuda://GPU-0"], 2, "cuda://GPU-0, which is not here"),
    ],
)
def test_faults_are_explained(variables, flags, status, message):
    run = Machine("h100", **variables).shardc(*asking(bundle_of("h100")), *flags)
    assert (run.status, run.broken_rules) == (status, [])
    assert message in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("target", "layout", "card"),
    [("h100", (1, 1), 0), ("h100", (1, 2), 1), ("h100", (2, 2), 0)],
)
def test_a_fault_on_one_card_ends_the_run(target, layout, card):
    """The other rank waits in the stand-in for NCCL, which would count a broken rule after 30 seconds."""
    run = Machine(target, 2, STAND_IN_FAULT=f"{card},150").shardc(*asking(bundle_of(target, *layout), 20))
    assert (run.status, run.broken_rules) == (3, [])
    assert re.search(
        rf"error: device [{card}{card + 2}] failed in `step`: .*illegal memory access", run.stderr
    )
    assert "Traceback" not in run.stderr


def test_no_memory_of_the_host_is_kept_for_the_weights():
    run = Machine("h100", 2).shardc(*asking(bundle_of("h100", 1, 2))).ended_well()
    calls = [words[0] for _, words in run.calls]
    assert calls[: calls.index("connect")].count("pin") == 2 * READERS
    assert calls[: calls.index("launch")].count("unpin") == 2 * READERS


@both_vendors
def test_the_cards_are_listed(target):
    assert Machine(target, 3).shardc("targets").ended_well().stdout.count("Stand-in") == 3


BREAKING = """
import ctypes as c, threading
cu, word, size = c.CDLL("libcuda.so.1"), c.c_void_p, c.c_size_t
memory, module, kernel, pinned = word(), word(), word(), word()
cu.cuCtxSetCurrent(word(1))
cu.cuMemAlloc(c.byref(memory), size(64))
cu.cuMemHostAlloc(c.byref(pinned), size(64), 4)
cu.cuModuleLoadDataEx(c.byref(module), b".entry k(.param .u64 p) .maxntid 64 {", 0, None, None)
cu.cuModuleGetFunction(c.byref(kernel), module, b"k")
def launch(down=1, threads=64, shared=0, stream=1):
    arguments = c.byref(c.pointer(memory))
    cu.cuLaunchKernel(kernel, 1, down, 1, threads, 1, 1, shared, word(stream), arguments, None)
launch(); launch(down=65536); launch(threads=65); launch(shared=50000); launch(stream=2)
cu.cuMemcpyAsync(pinned, memory, size(64), word(1))
cu.cuMemcpyAsync(memory, memory, size(8), word(2))
threading.Thread(target=cu.cuMemAlloc, args=(c.byref(memory), size(64))).start()
"""


def test_the_stand_in_notices_broken_rules():
    assert Machine("h100", 2).run(sys.executable, "-c", BREAKING).broken_rules == [
        "k has a grid of 1 x 65536 x 1",
        "k has too many threads",
        "k has too much shared memory",
        "k belongs to another context",
        "results in write-combined memory",
        "a copy beyond the memory of card 1",
        "cuMemAlloc without a current context",
    ]
