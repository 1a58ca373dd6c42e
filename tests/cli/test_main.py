from importlib import metadata

import pytest
from shardc_cli.main import COMMANDS

from tests.support.cli import shardc


def test_help_lists_every_command_with_a_whole_summary():
    lines = shardc("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in lines if line[2] != " "] == list(COMMANDS)
    assert [line for line in lines if line.endswith("...")] == []


def test_no_arguments_give_the_help():
    result = shardc()
    assert (result.exit_code, result.stderr) == (2, shardc("--help").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example(command):
    assert f"shardc {command}" in shardc(command, "-h").stdout.partition("Example")[2]


def test_version_names_torch_and_iree():
    versions = dict(line.split() for line in shardc("--version").stdout.splitlines())
    assert list(versions) == ["shardc", "torch", "iree-base-compiler", "iree-base-runtime"]
    assert versions["torch"] == metadata.version("torch")
    assert versions["iree-base-compiler"] == versions["iree-base-runtime"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("shardc p", ["plan", "pack", "push"]),
        ("shardc export --no", ["--no-cache"]),
        ("shardc nonsense --x", []),
    ],
)
def test_the_shell_completes_commands_and_options(line, offered):
    env = {"_SHARDC_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert [item.partition(",")[2] for item in shardc(env=env).stdout.split()] == offered
