"""Machines with stand-in cards, on which IREE's real CUDA and HIP drivers run."""

import functools
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.bundles import scratch_folder

SOURCES = Path(__file__).with_name("stand_ins")
# The driver's library and that for collectives, named as on a machine without a vendor's toolkit.
LIBRARIES = {"h100": ("libcuda.so.1", "libnccl.so.2"), "mi300x": ("libamdhip64.so.7", "librccl.so.1")}
SHARDC = (sys.executable, "-c", "from shardc_cli.main import main; main()")


def build(source, library, *flags):
    library.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-O1", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run([*command, SOURCES / source, *flags], check=True)
    return library


@functools.cache
def libraries(target, scratch=None):
    """The driver's, and that for collectives where pip's package would put it."""
    folder, (driver, collectives) = scratch or scratch_folder(), LIBRARIES[target]
    built = build("driver.c", folder / "driver" / driver, "-ldl", *["-DHIP"] * (target == "mi300x"))
    return built, build("nccl.c", folder / "nvidia/nccl/lib" / collectives, built)


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    calls: list  # of the libraries, each as its card and its words

    def count(self, name):
        return sum(words[0] == name for _, words in self.calls)

    def by_card(self, name):
        return Counter(card for card, words in self.calls if words[0] == name)

    def sizes(self, name):
        return [int(words[1]) for _, words in self.calls if words[0] == name]

    @property
    def broken_rules(self):
        return [" ".join(words[1:]) for _, words in self.calls if words[0] == "BROKEN"]

    def ended_well(self):
        assert (self.status, self.broken_rules) == (0, []), (self.broken_rules, self.stderr)
        return self


class Machine:
    def __init__(self, target, cards=1, *, nccl=True, scratch=None, **variables):
        driver, collectives = libraries(target, scratch) if scratch else libraries(target)
        self._log = (scratch or scratch_folder()) / "log"
        self._log.write_text("")
        folders = [driver.parent, *[collectives.parent] * nccl]
        self.variables = {
            **os.environ,
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)),
            "STAND_IN_CARDS": ",".join(map(str, range(cards))),
            "STAND_IN_LOG": str(self._log),
            **variables,
        }

    def shardc(self, *arguments, processes=({},)):
        return self.run(*SHARDC, *arguments, processes=processes)

    def run(self, *command, processes=({},)):
        """One process for each set of further variables."""
        started = [
            subprocess.Popen(
                list(map(str, command)),
                env=self.variables | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for variables in processes
        ]
        try:
            stdouts, stderrs = zip(*(process.communicate(timeout=240) for process in started), strict=True)
        finally:
            for process in started:
                process.kill()
        status = max((process.returncode for process in started), key=abs)
        return Run(status, "".join(stdouts), "".join(stderrs), self.logged().calls)

    def logged(self):
        """The calls since it was last asked."""
        lines = [line.split() for line in self._log.read_text().splitlines()]
        self._log.write_text("")
        return Run(0, "", "", [(int(card), words) for _, card, *words in lines])
