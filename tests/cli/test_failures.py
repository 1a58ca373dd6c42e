"""How a command's end reaches the user. The commands here are the test's own, inside the real shell."""

import json
import os
import signal
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner
from shardc_cli.main import Shardc
from shardc_cli.terminal import json_option, print_json

from sharding.errors import CheckError, InputError, Position, ShardcError
from tests.support.cli import SHARDC, shardc

GAP = InputError(
    "layers 12-13 are in no stage",
    at=Position("plan.yaml", 7, 14, 5, "  - {layers: 14-29, devices: [2, 3]}"),
    hint="the stage before ends at layer 11",
)

# A command that says when it has started, waits, and says when it has cleaned up.
WAITING = """
import time, click
from shardc_cli.main import main

@click.command()
def wait():
    try:
        click.echo("started")
        time.sleep(60)
    finally:
        click.echo("cleaned up")

main.get_command = lambda *_: wait
main(["export"])
"""


def run_command(body, *args, env=None):
    @click.command()
    @json_option
    def command(as_json):
        body()

    group = Shardc("shardc")
    group.get_command = lambda *_: command
    return CliRunner().invoke(group, ["plan", *args], env=env, catch_exceptions=False)


def fail_with(error, *args, env=None):
    def body():
        raise error

    return run_command(body, *args, env=env)


def test_an_error_has_a_file_a_line_a_caret_and_a_hint():
    result = fail_with(GAP)
    assert result.stdout == ""
    assert result.stderr == (
        "error: layers 12-13 are in no stage\n"
        "  --> plan.yaml:7\n"
        "   7 |   - {layers: 14-29, devices: [2, 3]}\n"
        "                    ^^^^^\n"
        "hint: the stage before ends at layer 11\n"
    )


@pytest.mark.parametrize(("kind", "status"), [(CheckError, 1), (InputError, 2), (ShardcError, 3)])
def test_each_kind_of_error_has_its_status(kind, status):
    result = fail_with(kind("no"))
    assert (result.exit_code, result.stderr) == (status, "error: no\n")


@pytest.mark.parametrize(
    ("line", "excerpt"),
    [
        ("模型: bad", "   1 | 模型: bad\n             ^^^"),
        ("\x1b:\tbad", "   1 | \\x1b: bad\n             ^^^"),
        (f"{'a' * 999}bad{'z' * 999}", f"   1 | ...{'a' * 100}bad{'z' * 100}...\n{' ' * 110}^^^"),
    ],
    ids=["wide", "control", "long"],
)
def test_the_caret_stays_under_its_word(line, excerpt):
    result = fail_with(InputError("no", at=Position("a.yaml", 1, line.index("bad") + 1, 3, line)))
    assert result.stderr == f"error: no\n  --> a.yaml:1\n{excerpt}\n"


def test_markup_and_control_characters_stay_text():
    result = fail_with(InputError("no key `[/bold] :smile: \x1b[2J\u202e\udcff`"))
    assert result.stderr == "error: no key `[/bold] :smile: \\x1b[2J\\u202e\\udcff`\n"


def test_a_failure_under_json_is_a_document():
    assert json.loads(fail_with(GAP, "--json").stdout) == {
        "error": {
            "status": 2,
            "message": "layers 12-13 are in no stage",
            "hint": "the stage before ends at layer 11",
            "at": {"file": "plan.yaml", "line": 7, "column": 14},
        }
    }


def test_a_failed_check_keeps_the_commands_own_document():
    def body():
        print_json({"error_at_stage": float("nan")})
        raise CheckError("stage 1 diverges")

    result = run_command(body, "--json")
    assert (result.exit_code, result.stderr) == (1, "error: stage 1 diverges\n")
    assert json.loads(result.stdout) == {"error_at_stage": None}


@pytest.mark.parametrize(
    ("args", "message", "hint"),
    [
        (["exprot"], "unknown command `exprot`", "did you mean `export`?"),
        (["cache", "--claer"], "unknown option `--claer`", "did you mean `--clear`?"),
        (["cache", "away"], "got unexpected extra argument (away)", "see `shardc cache --help`"),
    ],
)
def test_usage_errors_have_the_same_form(args, message, hint):
    result = shardc(*args, "--json")
    assert (result.exit_code, result.stderr) == (2, f"error: {message}\nhint: {hint}\n")
    assert json.loads(result.stdout)["error"]["message"] == message


def test_github_gets_an_annotation_with_a_path_from_the_checkout(tmp_path):
    error = InputError("100% wrong", at=Position(str(tmp_path / "a,b" / "plan.yaml"), 7, 14), hint="mend it")
    result = fail_with(error, env={"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(tmp_path)})
    annotation = "::error file=a%2Cb/plan.yaml,line=7,col=14::100%25 wrong%0Ahint: mend it"
    assert result.stderr.splitlines()[-1] == annotation


def test_a_missing_path_is_bad_input(tmp_path):
    result = run_command((tmp_path / "absent").read_text)
    assert (result.exit_code, result.stderr) == (2, f"error: {tmp_path}/absent: no such file or directory\n")


def test_a_bug_is_not_mistaken_for_a_failed_check():
    result = run_command(lambda: 1 / 0)
    assert result.exit_code == 3
    assert "Traceback" in result.stderr
    assert "error: unexpected ZeroDivisionError: division by zero\n" in result.stderr


@pytest.mark.parametrize(("number", "word"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")])
def test_a_signal_unwinds_the_command(number, word):
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + WAITING
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(number)
        assert process.communicate() == ("cleaned up\n", f"error: {word}\n")
    assert process.returncode == 128 + number


@pytest.mark.parametrize("args", [["cache"], ["cache", "--json"], ["--version"]])
def test_a_reader_that_left_ends_the_command_quietly(args):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([SHARDC, *args], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")


@pytest.mark.parametrize("args", [["cache"], ["cache", "--json"]])
def test_output_that_cannot_be_written_is_a_failure_of_the_system(tmp_path, args):
    script = 'ulimit -f 0; "$@" > out'
    result = subprocess.run(["sh", "-c", script, "sh", SHARDC, *args], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stderr) == (3, b"error: file too large\n")


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_change_no_exit_status(closing):
    for command, status in (("schema", 0), ("plan absent.yaml --json", 2)):
        done = subprocess.run(["sh", "-c", f'"$0" {command} {closing}', SHARDC], capture_output=True)
        assert (done.returncode, b"Traceback" in done.stderr) == (status, False)
