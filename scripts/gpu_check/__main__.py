"""Checks the numbers of prepared bundles on this machine's card, and measures an 8B shape beside torch."""

import argparse
import json
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from scripts.gpu_check import FOLDER


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help="what `prepare` wrote")
    folder, began = parser.parse_args().folder, time.monotonic()
    if not (folder / "check.json").is_file():
        parser.error(
            f"nothing is prepared in {folder}; run `scripts/check-gpu prepare` where there is a network"
        )
    cases = json.loads((folder / "check.json").read_text())
    with tempfile.TemporaryDirectory(prefix="shardc-") as scratch:
        for wheel in (folder / "wheels").glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(Path(scratch, "site"))
        sys.path.insert(0, str(Path(scratch, "site")))
        from scripts.gpu_check import numbers, speed
        from sharding.errors import ShardcError

        try:
            are_right = numbers.check(folder, cases)
            speed.measure(folder / "speed", Path(scratch, "weights"))
        except ShardcError as error:
            print(
                f"error: {error.message}",
                *[f"hint: {error.hint}"] * bool(error.hint),
                sep="\n",
                file=sys.stderr,
            )
            return error.status
    print(f"\nThe numbers are {'right' if are_right else 'WRONG'}. It took {time.monotonic() - began:.0f} s.")
    return 0 if are_right else 1


sys.exit(main())
