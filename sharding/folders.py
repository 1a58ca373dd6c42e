"""Where shardc keeps files between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`SHARDC_CACHE`, or the platform's usual place. The folder may not exist yet."""
    chosen = os.environ.get("SHARDC_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("shardc")
