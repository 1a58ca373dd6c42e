"""Runs the command line as a user would."""

import sys
from pathlib import Path

from click.testing import CliRunner
from shardc_cli.main import main

SHARDC = str(Path(sys.executable).with_name("shardc"))  # for tests that need a process of its own


def shardc(*args, env=None, stdin=None):
    """Run in this process. The result has `exit_code`, `stdout` and `stderr`."""
    return CliRunner().invoke(main, [str(arg) for arg in args], stdin, env, catch_exceptions=False)
