"""The results so far, as lines of JSON. Each is on the disk and on the screen as soon as it is known."""

import json
from dataclasses import dataclass
from pathlib import Path

WRONG = "wrong numbers"


@dataclass(frozen=True)
class Results:
    path: Path

    def add(self, case: str, **row: object) -> None:
        row = {name: float(f"{it:.3g}") if isinstance(it, float) else it for name, it in row.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a") as file:
            file.write(json.dumps({"case": case, **row}) + "\n")
        print(f"{case}: {', '.join(f'{name} {it}' for name, it in row.items())}", flush=True)

    def of(self, case: str) -> list[dict]:
        rows = map(json.loads, self.path.read_text().splitlines()) if self.path.exists() else ()
        return [row for row in rows if row["case"] == case]

    def ending(self, case: str) -> str:
        """Empty if it has not ended."""
        return next((row["ending"] for row in self.of(case) if "ending" in row), "")
