"""`shardc run` as one of torchrun's processes would start it, in a fork that has torch already."""

import os
import signal

from shardc_cli.main import main

from sharding.runtime.device import loaded
from sharding.runtime.distributed import watch


def run(arguments, environment, rank, scratch, frozen):
    """The process `frozen` stops at its first call, as if its host had lost power."""
    os.environ.update(
        environment, RANK=str(rank), LOCAL_RANK=str(rank % int(environment["LOCAL_WORLD_SIZE"]))
    )
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(scratch / f"{name}{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    if frozen is not None:
        watch.SILENCE_SECONDS = 3
    if frozen == rank:
        loaded.LoadedDevice.call = lambda *_, **__: os.kill(os.getpid(), signal.SIGSTOP)
    main(["run", *arguments])
