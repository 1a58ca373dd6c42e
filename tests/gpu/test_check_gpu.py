"""How scripts/check-gpu spends a card's time. Its cases here have nothing to run."""

import json
import subprocess
import sys
from pathlib import Path


def check(folder, *flags):
    command = [sys.executable, "-m", "scripts.gpu_check", folder, *flags]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return ended, {row["case"]: row["ending"] for row in rows}


def test_a_case_that_fails_or_hangs_costs_only_itself_and_a_second_run_goes_on(tmp_path):
    limits = {"hangs": 0.01, "too long for now": 300, "fails": 60}
    cases = [{"name": name, "kind": "missing", "seconds": it, "settings": {}} for name, it in limits.items()]
    (tmp_path / "check.json").write_text(json.dumps(cases))
    ended, endings = check(tmp_path, "--seconds", "200")
    assert (ended.returncode, list(endings)) == (3, ["hangs", "fails"])
    assert endings["hangs"] == "stopped after 0.01 s"
    assert "No module named 'scripts.gpu_check.missing'" in endings["fails"]
    assert "0 done, 0 with wrong numbers, 2 failed, 1 left to run." in ended.stdout
    ended, endings = check(tmp_path)
    assert list(endings) == ["hangs", "fails", "too long for now"]
    assert "hangs" not in ended.stdout
