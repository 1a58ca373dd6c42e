"""shardc for a host that only runs bundles: the same code, without what only an export needs.

An extra can add dependencies but not take any away, so this is a distribution of its own.
"""

import re
import tomllib
from pathlib import Path

from setuptools import setup

LEFT_OUT = {"iree-base-compiler", "sympy", "torch"}

whole = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text())
project, layout = whole["project"], whole["tool"]["setuptools"]
setup(
    name="shardc-runtime",
    version=project["version"],
    description="Run and serve the bundles that shardc exports, without torch or IREE's compiler",
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=[it for it in project["dependencies"] if re.split("[<=>]", it)[0] not in LEFT_OUT],
    packages=layout["packages"],
    package_dir={package: f"../{folder}" for package, folder in layout["package-dir"].items()},
    package_data={"": layout["package-data"]["*"]},
    entry_points={"console_scripts": [f"{name} = {target}" for name, target in project["scripts"].items()]},
)
