"""Whether a new file or folder can be made, asked before any work is done."""

import os
from pathlib import Path


def unwritable_parent(path: Path) -> Path | None:
    """The nearest thing above `path` that exists, unless that is a folder which can be written to."""
    parent = next(folder for folder in Path(os.path.realpath(path)).parents if os.path.lexists(folder))
    return None if parent.is_dir() and os.access(parent, os.W_OK | os.X_OK) else parent
