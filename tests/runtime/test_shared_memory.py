"""CPU ranks that reduce inside their modules."""

import os
import threading
import time

import numpy as np
import pytest

from sharding.bundle import open_bundle
from sharding.frontends.fit import open_weights
from sharding.ir.paging import PoolSizes
from sharding.runtime.device import collectives, loaded, shared_memory
from sharding.runtime.device.threaded_stage import load_stage
from tests.support.bundles import exported
from tests.support.sweeps import swept

TOKENS = np.arange(3, 3 + 2 * 21, dtype=np.int32).reshape(2, 21)
INPUTS = {
    "tokens": TOKENS,
    "start": np.zeros(2, np.int32),
    "count": np.array([21, 7], np.int32),
    "page_table": np.arange(4, dtype=np.int32).reshape(2, 2),
}


def stage_of(ranks):
    bundle = open_bundle(exported(tensor=ranks))
    return load_stage(bundle, 0, open_weights(bundle, None), {}, PoolSizes(4, 2))


def logits(ranks):
    with stage_of(ranks) as stage:
        return [stage.call("prefill", INPUTS)["logits"] for _ in range(3)]


@pytest.mark.parametrize(("ranks", "slot_bytes"), [(2, shared_memory.SLOT_BYTES), (2, 192), swept(3, 192)])
def test_no_python_runs_between_layers_and_the_bits_are_the_hosts(monkeypatch, ranks, slot_bytes):
    with monkeypatch.context() as patch:
        patch.delattr(os, "memfd_create")
        (wanted, *_), served = logits(ranks), []
    monkeypatch.setattr(shared_memory, "SLOT_BYTES", slot_bytes)
    monkeypatch.setattr(collectives.Collectives, "_serve", lambda *given: served.append(given))
    for got in logits(ranks):
        np.testing.assert_array_equal(got, wanted)
    assert not served


def test_ranks_on_one_core_take_turns():
    """They believe that each has its own, and so they spin first."""
    wanted, results = logits(2)[0], []

    def on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # of this thread, and those that it starts
        results.extend(logits(2))

    thread = threading.Thread(target=on_one_core)
    thread.start()
    thread.join()
    np.testing.assert_array_equal(results, [wanted] * 3)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_releases_those_that_wait_in_their_modules(monkeypatch, failing):
    real = loaded.LoadedDevice.call

    def call(self, *arguments, **options):
        if self._id == failing:
            time.sleep(0.2)  # by now the other sleeps too
            raise MemoryError
        return real(self, *arguments, **options)

    monkeypatch.setattr(loaded.LoadedDevice, "call", call)
    with pytest.raises(MemoryError):
        logits(2)
