"""shardc in processes of its own, on loopback."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.cli import SHARDC

LOOPBACK = {"GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo"))}
PATIENCE = 180  # only so that a hang ends


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextmanager
def started(*command, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | LOOPBACK | (env or {})
    with psutil.Popen(list(map(str, command)), env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    each.kill()


def torchrun(processes, *args):
    options = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return started(Path(sys.executable).with_name("torchrun"), *options, "--no-python", SHARDC, *args)


def mpiexec(processes, *args, hosts=1, options=()):
    """With several `hosts`, MPICH deals the processes out to so many made-up ones, and joins those by TCP."""
    apart = {
        "MPIR_CVAR_NUM_CLIQUES": str(hosts),
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": LOOPBACK["GLOO_SOCKET_IFNAME"],
    }
    launcher = Path(sys.executable).with_name("mpiexec")
    return started(launcher, *options, "-n", processes, SHARDC, *args, env=apart)


def url_of(server):
    """Once `shardc serve` listens."""
    said = []
    for line in iter(server.stderr.readline, ""):
        if found := re.fullmatch(r"serving .* at (\S+)\n", line):
            return found[1]
        said.append(line)
    raise AssertionError("".join(said))
