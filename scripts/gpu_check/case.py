"""The process of one case. Its arguments are the case, the prepared folder and the file of results."""

import json
import sys
from importlib import import_module
from pathlib import Path

from scripts.gpu_check.results import Results
from sharding.errors import ShardcError

case, folder, results = json.loads(sys.argv[1]), Path(sys.argv[2]), Results(Path(sys.argv[3]))
try:
    for row in import_module(f"scripts.gpu_check.{case['kind']}").check(folder, **case["settings"]):
        results.add(case["name"], **row)
except ShardcError as error:
    print("; ".join(filter(None, [error.message, error.hint])), file=sys.stderr)
    sys.exit(error.status)
