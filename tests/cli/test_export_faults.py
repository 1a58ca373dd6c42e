"""Whatever stops an export, the folder holds the old bundle or the new one."""

import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.bundles import exported
from tests.support.cli import SHARDC, shardc


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def project(tmp_path):
    """A bundle of one stage, beside a config that would replace it by one of two."""
    folder = shutil.copytree(exported().parent, tmp_path / "project")
    shutil.copy(exported(pipeline=2).with_name("plan.yaml"), folder)
    return folder


def start(project, *flags, **options):
    command = [SHARDC, "export", project / "plan.yaml", "-o", project / "bundle", *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def compilers_of(process):
    """Wait until it is compiling."""
    while process.poll() is None:
        try:
            children = psutil.Process(process.pid).children()
            if found := [child for child in children if "--compile-to=hal" in child.cmdline()]:
                return found
        except psutil.Error:
            pass
        time.sleep(0.01)
    raise AssertionError(process.stderr.read())


def assert_recovers(project):
    assert shardc("export", project / "plan.yaml", "-o", project / "bundle").exit_code == 0
    assert contents(project / "bundle") == contents(exported(pipeline=2))
    assert {path.name for path in project.iterdir()} == {"bundle", "checkpoint", "plan.yaml"}


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_while_compiling_leaves_no_compiler_behind(project, number, status):
    process = start(project, "--no-cache", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    compilers = compilers_of(process)
    for compiler in compilers:
        compiler.suspend()  # so that none can end by finishing
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    _, alive = psutil.wait_procs(compilers, timeout=10)
    assert not [compiler for compiler in alive if compiler.status() != psutil.STATUS_ZOMBIE]
    assert contents(project / "bundle") == contents(exported())
    assert_recovers(project)


def test_a_compiler_crash_is_a_short_message_with_a_reproducer(project):
    process = start(project, "--no-cache")
    compilers_of(process)[0].send_signal(signal.SIGSEGV)
    message = process.communicate()[1]
    assert process.returncode == 3
    assert "the compiler crashed on device" in message
    assert "the command and its whole output are in" in message
    assert len(message.splitlines()) < 8
    assert contents(project / "bundle") == contents(exported())


def test_a_kill_while_writing(project):
    process = start(project)
    while process.poll() is None and not (project / ".bundle.shardc-new").exists():
        pass
    process.kill()
    process.communicate()
    assert contents(project / "bundle") in (contents(exported()), contents(exported(pipeline=2)))
    assert_recovers(project)


def test_no_room_for_a_module(project):
    process = start(project, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    assert "what was there is unchanged" in process.communicate()[1]
    assert process.returncode == 3
    assert contents(project / "bundle") == contents(exported())
    assert_recovers(project)


def test_two_exports_to_one_folder_do_not_mix(project):
    shutil.copy(exported(pipeline=2, tensor=2).with_name("plan.yaml"), project / "other.yaml")
    other = subprocess.Popen([SHARDC, "export", project / "other.yaml", "-o", project / "bundle"])
    process = start(project)
    process.communicate()
    assert (process.returncode, other.wait()) == (0, 0)
    assert contents(project / "bundle") in (contents(exported(pipeline=2, tensor=it)) for it in (1, 2))
