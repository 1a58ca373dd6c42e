import os
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from sharding.compiler.iree.driver import Compiler, compiler_program
from sharding.errors import InputError, Position, ShardcError

PARSE_ONLY = ["--compile-to=input", "--iree-hal-target-device=vulkan"]
GOOD = b"func.func @answer() { return }"


def bad(location="unknown"):
    return f"func.func @answer() -> i32 {{ return loc({location}) }}".encode()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDC_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def stalling(tmp_path):
    """Flags with which the real compiler waits for ever: its output is a pipe that nobody opens."""
    os.mkfifo(tmp_path / "stall")
    return [*PARSE_ONLY, "-o", str(tmp_path / "stall")]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def compilers(parent=None):
    def is_compiler(child):
        try:
            return child.name() == "iree-compile" and is_alive(child)
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_compiler, psutil.Process(parent).children()))


def error_of(source, flags=PARSE_ONLY):
    with Compiler(1) as compiler, pytest.raises(ShardcError) as caught:
        compiler.run(source, flags, "stage 0")
    return caught.value


def report_of(error):
    return Path(re.search(r"are in (.*), beside", error.hint)[1])


def test_the_output_comes_back():
    with Compiler(1) as compiler:
        assert b"@answer" in compiler.run(GOOD, PARSE_ONLY, "stage 0")


def test_a_failure_is_one_line_and_its_reproducer_fails_alike():
    error = error_of(bad())
    assert (error.status, error.at) == (3, None)
    assert error.message == (
        "the compiler failed on stage 0: "
        "'func.return' op has 0 operands, but enclosing function (@answer) returns 1"
    )
    report = report_of(error)
    _, *arguments = shlex.split(report.read_text().splitlines()[0])
    again = subprocess.run(
        [compiler_program(), *arguments], cwd=report.parent, capture_output=True, text=True
    )
    assert "has 0 operands" in again.stderr


def test_a_reproducer_is_saved_though_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert report_of(error_of(bad())).with_suffix(".mlir").read_bytes() == bad()


def test_a_failure_in_python_code_points_at_its_line(tmp_path):
    path = tmp_path / "my net.py"
    path.write_text("def forward(x):\n    return x.odd()\n")
    assert error_of(bad(f'"{path}":2:0')).at == Position(str(path), 2, 5, 14, "    return x.odd()")


def test_a_bad_flag_is_the_users_input(tmp_path):
    error = error_of(GOOD, ["--iree-opt-levl=O3"])
    assert isinstance(error, InputError)
    assert error.hint == "did you mean `--iree-opt-level=O3`?"
    assert not (tmp_path / "cache").exists()


def error_after(number, flags):
    with ThreadPoolExecutor() as pool, Compiler(1) as compiler:
        running = pool.submit(compiler.run, GOOD, flags, "stage 0")
        (process,) = eventually(compilers)
        process.send_signal(number)
        return running.exception()


def test_a_crash_is_named_and_has_a_reproducer(stalling):
    error = error_after(signal.SIGABRT, stalling)
    assert error.message == f"the compiler crashed on stage 0 ({signal.strsignal(signal.SIGABRT)})"
    assert report_of(error).with_suffix(".mlir").read_bytes() == GOOD


def test_a_killed_compiler_suggests_less_memory(stalling):
    assert "--jobs 1" in error_after(signal.SIGKILL, stalling).hint


def test_only_so_many_run_at_once_and_leaving_ends_them_all(stalling):
    with ThreadPoolExecutor(4) as pool, Compiler(2) as compiler:
        runs = [pool.submit(compiler.run, GOOD, stalling, "stage 0") for _ in range(4)]
        eventually(lambda: all(run.running() for run in runs) and len(compilers()) >= 2)
        time.sleep(0.2)
        assert len(compilers()) == 2
    assert {run.exception().message for run in runs} == {"the compilation of stage 0 was cancelled"}
    assert not compilers()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_compiler_and_no_scratch_file_outlives_shardc(tmp_path, stalling, number):
    script = f"""
import signal
from sharding.compiler.iree.driver import Compiler
signal.signal(signal.SIGINT, signal.default_int_handler)
with Compiler(1) as compiler:
    compiler.run({GOOD}, {stalling}, "stage 0")
"""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-c", script], env=env, stderr=subprocess.DEVNULL) as parent:
        (process,) = eventually(lambda: compilers(parent.pid))
        assert list(scratch.iterdir())
        parent.send_signal(number)
    eventually(lambda: not is_alive(process))
    assert not list(scratch.iterdir())
