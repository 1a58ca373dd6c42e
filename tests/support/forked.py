"""`shardc run` in a process for each device, as torchrun would start them."""

import multiprocessing

from tests.runtime import forked_rank
from tests.support.processes import LOOPBACK, PATIENCE, free_port


def run_forked(scratch, folders, *args, frozen=None, hosts=1):
    """Each process's exit status, stdout and stderr. Forks spare every one of them importing torch."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(
        [
            "sharding.runtime.distributed.gloo",
            "sharding.runtime.distributed.cluster",
            "sharding.runtime.run_command",
        ]
    )
    shared = {
        "WORLD_SIZE": str(len(folders)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        **LOOPBACK,
    }
    shared["LOCAL_WORLD_SIZE"] = str(-(-len(folders) // hosts))
    processes = [
        forks.Process(
            target=forked_rank.run,
            args=([str(it) for it in (folder, *args)], shared, rank, scratch, frozen),
        )
        for rank, folder in enumerate(folders)
    ]
    for process in processes:
        process.start()
    for rank, process in enumerate(processes):
        process.join(0 if rank == frozen else PATIENCE)
    results = [
        (process.exitcode, *((scratch / f"{name}{rank}").read_text() for name in ("stdout", "stderr")))
        for rank, process in enumerate(processes)
    ]
    for process in processes:
        process.kill()
    return results
