"""The output folder is the old bundle or the new one, whatever happens to the writer."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sharding.bundle import folder as folder_module
from sharding.bundle.folder import check_destination, writing
from sharding.errors import InputError
from tests.support.sweeps import swept

FILES = ("manifest.json", "device0.vmfb", "device1.vmfb")

# Writes the bundle "new", and is killed as it is about to do its Nth thing to the file system.
WRITER = """
import os, resource, signal, sys
from pathlib import Path
from sharding.bundle import folder
from sharding.errors import ShardcError

destination, mode, number = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
if mode == "two renames":
    folder.exchange = lambda first, second: False
if mode == "size limit":
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))

def count(event, _):
    global number
    if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "ctypes.dlsym"):
        number -= 1
        if number == 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
try:
    with folder.writing(destination, []) as staging:
        for name in ("manifest.json", "device0.vmfb", "device1.vmfb"):
            (staging / name).write_text('{"version": 1, "shardc": "new", "stages": []}')
except ShardcError as error:
    print(error.status, error)
"""


def fill(folder, mark, names=FILES):
    for name in names:
        (folder / name).write_text(json.dumps({"version": 1, "shardc": mark, "stages": []}))


def write(destination, mark, names=FILES):
    with writing(destination, []) as staging:
        fill(staging, mark, names)


def mark_of(destination):
    """Fails unless the bundle is whole and of one writer."""
    (mark,) = {json.loads((destination / name).read_text())["shardc"] for name in FILES}
    return mark


def run_writer(destination, mode, number=0):
    command = [sys.executable, "-c", WRITER, destination, mode, str(number)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_new_bundle_replaces_the_old_and_leaves_nothing_beside_it(tmp_path):
    destination = tmp_path / "a b" / "набор"
    write(destination, "old", (*FILES, "device2.vmfb", "device2.mlir", "device2.irpa"))
    write(destination, "new")
    assert mark_of(destination) == "new"
    assert sorted(os.listdir(destination)) == sorted(FILES)
    assert os.listdir(destination.parent) == ["набор"]


def test_files_that_the_user_put_into_a_bundle_stay(tmp_path):
    write(tmp_path / "out", "old")
    (tmp_path / "out/notes").mkdir()
    (tmp_path / "out/notes/a.txt").write_text("mine")
    (tmp_path / "out/link").symlink_to("nowhere")
    write(tmp_path / "out", "new")
    assert (tmp_path / "out/notes/a.txt").read_text() == "mine"
    assert os.readlink(tmp_path / "out/link") == "nowhere"


def test_a_users_file_is_not_overwritten_by_one_of_the_same_name(tmp_path):
    write(tmp_path / "out", "old")
    (tmp_path / "out/config.json").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite .*config\.json"):
        write(tmp_path / "out", "new", (*FILES, "config.json"))
    assert (tmp_path / "out/config.json").read_text() == "mine"


def test_a_symlink_keeps_leading_to_the_bundle(tmp_path):
    write(tmp_path / "real", "old")
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert mark_of(tmp_path / "real") == "new"


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_failure_leaves_the_old_bundle(tmp_path, failure):
    def fail_halfway():
        with writing(tmp_path / "out", []) as staging:
            fill(staging, "new", FILES[:1])
            raise failure

    write(tmp_path / "out", "old")
    with pytest.raises(failure):
        fail_halfway()
    assert mark_of(tmp_path / "out") == "old"
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("mode", ["one swap", swept("two renames")])
def test_a_kill_at_any_moment_leaves_a_whole_bundle_and_the_next_writer_cleans_up(tmp_path, mode):
    destination, seen = tmp_path / "out", set()
    for number in range(1, 100):
        write(destination, "old")
        assert os.listdir(tmp_path) == ["out"]
        (destination / "mine").touch()
        status = run_writer(destination, mode, number).returncode
        if mode == "two renames":  # between them there is no folder, until the next writer puts it back
            with pytest.raises(ZeroDivisionError), writing(destination, []):
                raise ZeroDivisionError
        assert (destination / "mine").exists()
        if status == 0:
            break
        assert status == -signal.SIGKILL
        seen.add(mark_of(destination))
    assert (status, seen) == (0, {"old", "new"})


def test_a_full_disk_is_explained_and_loses_nothing(tmp_path):
    write(tmp_path / "out", "old")
    result = run_writer(tmp_path / "out", "size limit")
    assert result.stdout == f"3 cannot write the bundle {tmp_path}/out: file too large\n"
    assert mark_of(tmp_path / "out") == "old"
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("can_swap", [True, False])
def test_rival_writers_never_mix(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(folder_module, "exchange", lambda first, second: False)
    marks = [f"writer {number}" for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda mark: write(tmp_path / "out", mark), marks))
    assert mark_of(tmp_path / "out") in marks
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    "content", [{"thesis.tex": "mine"}, {"manifest.json": '{"name": "a web app", "version": 1}'}]
)
def test_a_folder_that_is_no_bundle_is_never_replaced(tmp_path, content):
    for name, text in content.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="is not empty and is not a bundle"):
        write(tmp_path, "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == content


def test_a_folder_that_is_filled_meanwhile_is_not_replaced_either(tmp_path):
    def write_slowly():
        with writing(tmp_path / "out", []) as staging:
            fill(staging, "new")
            (tmp_path / "out").mkdir()
            (tmp_path / "out/device0.vmfb").write_text("mine")

    with pytest.raises(InputError, match="is not a bundle"):
        write_slowly()
    assert (tmp_path / "out/device0.vmfb").read_text() == "mine"


@pytest.mark.parametrize(
    "destination", ["models", "models/llama", "models/llama/out", "link", "link/../llama"]
)
def test_the_checkpoint_is_never_written_to(tmp_path, destination):
    (tmp_path / "models/llama").mkdir(parents=True)
    (tmp_path / "link").symlink_to("models/llama")
    with pytest.raises(InputError, match="which is an input"):
        check_destination(tmp_path / destination, [tmp_path / "models/llama"])


def test_a_project_that_keeps_its_weights_beside_its_config_may_gain_a_subfolder(tmp_path):
    inputs = [tmp_path, tmp_path / "model.safetensors", tmp_path / "plan.yaml"]
    check_destination(tmp_path / "out", inputs)
    for destination, protect in ((tmp_path, inputs), (tmp_path / "out", inputs[:2])):
        with pytest.raises(InputError, match="which is an input"):
            check_destination(destination, protect)


def test_places_that_cannot_become_a_bundle_are_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for name, message in [
        ("file", "is not a folder"),
        ("file/out", "is not a writable folder"),
        ("here", "holds the current directory"),
    ]:
        with pytest.raises(InputError, match=message):
            check_destination(tmp_path / name, [])
