import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

TALKING = r"""
from rich.table import Table
from shardc_cli.terminal import out, progress, warn

with progress() as report:
    report("compiling [bold]stage 0")
    warn("a gather")
table = Table(box=None, show_header=False, pad_edge=False)
table.add_row("[red]key\x1b]0;title")
out.print(table)
"""
YELLOW = re.compile(r"\x1b\[[\d;]*33m")
HIDE_CURSOR = "\x1b[?25l"


def on_a_terminal(**variables):
    ours, theirs = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "TTY_INTERACTIVE")}
    env |= {"TERM": "xterm", **variables}
    shown = b""
    with subprocess.Popen([sys.executable, "-c", TALKING], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other side has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode()


def test_a_log_gets_plain_lines_with_data_and_talk_apart():
    result = subprocess.run([sys.executable, "-c", TALKING], capture_output=True, text=True)
    assert result.stderr == "compiling [bold]stage 0\nwarning: a gather\n"
    assert result.stdout == "[red]key\\x1b]0;title\n"


def test_a_terminal_gets_colour_and_a_spinner_but_none_of_the_users_escapes():
    shown = on_a_terminal()
    assert YELLOW.search(shown)
    assert HIDE_CURSOR in shown
    assert "compiling [bold]stage 0" in shown
    assert "\x1b]0;title" not in shown


def test_no_color_is_honoured():
    shown = on_a_terminal(NO_COLOR="1")
    assert "warning:" in shown
    assert not YELLOW.search(shown)
