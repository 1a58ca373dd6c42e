"""Runs the prepared cases on this machine's card, the most informative first.

Each has a process and a time limit of its own, so one that hangs or faults costs only itself. A case that has
ended is not run again, so a second run goes on where the first ran out of time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from scripts.gpu_check import FOLDER
from scripts.gpu_check.results import WRONG, Results


def run_case(case: dict, folder: Path, results: Results, site: Path) -> str:
    """How it ended."""
    with tempfile.TemporaryDirectory(prefix="shardc-") as scratch:
        command = [
            sys.executable,
            "-u",
            "-m",
            "scripts.gpu_check.case",
            json.dumps(case),
            folder,
            results.path,
        ]
        paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        variables = os.environ | {"PYTHONPATH": paths, "TMPDIR": scratch}
        try:
            ended = subprocess.run(
                command, env=variables, timeout=case["seconds"], stderr=subprocess.PIPE, text=True
            )
        except subprocess.TimeoutExpired:
            return f"stopped after {case['seconds']} s"
    print(ended.stderr, end="", file=sys.stderr)
    if ended.returncode:
        return f"failed with status {ended.returncode}: {ended.stderr.strip()[-300:]}"
    return WRONG if any(row.get("is_right") is False for row in results.of(case["name"])) else "done"


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help="what `prepare` wrote")
    parser.add_argument("--results", type=Path, help="lines of JSON; by default results.jsonl in the folder")
    parser.add_argument("--seconds", type=int, default=570, help="no case starts that could end later")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases with this in their names")
    options, began = parser.parse_args(), time.monotonic()
    folder, results = options.folder, Results(options.results or options.folder / "results.jsonl")
    if not (folder / "check.json").is_file():
        parser.error(
            f"nothing is prepared in {folder}; run `scripts/check-gpu prepare` where there is a network"
        )
    cases = [it for it in json.loads((folder / "check.json").read_text()) if options.only in it["name"]]
    if not cases:
        parser.error(f"no case in {folder / 'check.json'} has `{options.only}` in its name")
    with tempfile.TemporaryDirectory(prefix="shardc-") as site:
        for wheel in (folder / "wheels").glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(site)
        for case in cases:
            started = time.monotonic()
            if not results.ending(case["name"]) and started - began + case["seconds"] <= options.seconds:
                ending = run_case(case, folder, results, Path(site))
                results.add(case["name"], ending=ending, seconds=round(time.monotonic() - started))
    endings = [results.ending(case["name"]) for case in cases]
    done, wrong, left = endings.count("done"), endings.count(WRONG), endings.count("")
    failed = len(cases) - done - wrong - left
    print(f"\n{done} done, {wrong} with wrong numbers, {failed} failed, {left} left to run.")
    print(f"It took {time.monotonic() - began:.0f} s. The results are in {results.path}.")
    return 1 if wrong else 0 if done == len(cases) else 3


sys.exit(main())
