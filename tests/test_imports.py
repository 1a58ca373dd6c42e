"""What is loaded when. The direction of imports is import-linter's to check: see pyproject.toml."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.bundles import exported
from tests.support.cli import SHARDC
from tests.support.sparse import write_sparse_llama

ROOT = Path(__file__).parent.parent
HEAVY = ("torch", "iree", "transformers")


def imports_of(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            names |= {".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names}
    return names


def within(names, packages):
    return {name for name in names for package in packages if f"{name}.".startswith(f"{package}.")}


def files_of(package):
    files = sorted((ROOT / "sharding" / package).rglob("*.py"))
    assert files
    return files


def loaded_by(*command):
    """The modules that a Python process really imports."""
    result = subprocess.run([sys.executable, "-v", *map(str, command)], capture_output=True, text=True)
    assert result.returncode == 0, [line for line in result.stderr.splitlines() if "rror" in line]
    loaded = {line.split("'")[1] for line in result.stderr.splitlines() if line.startswith("import '")}
    assert "sharding.errors" in loaded
    return loaded


def test_torch_modules_know_nothing_of_sharding():
    modules = [path for path in files_of("frontends/builtin") if "(nn.Module)" in path.read_text()]
    assert modules
    for path in modules:
        ours = within(imports_of(path), ["sharding"])
        assert ours == within(ours, ["sharding.frontends", "sharding.trace.ops", "sharding.ir.batch"]), (
            path.name
        )


def test_torchs_private_api_is_used_in_one_file():
    private = re.compile(
        r"torch(\.\w+)*\._[a-zA-Z]|torch\S* import _|torch\.fx|(?<!self)\._(schema|call_impl|buffers)\b"
    )
    assert [path.name for path in files_of("") if private.search(path.read_text())] == ["torch_private.py"]


def test_the_packages_before_tracing_load_no_torch_by_way_of_others():
    paths = [path for package in ("theta", "config", "ir", "plan", "bundle") for path in files_of(package)]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    assert not within(loaded_by("-c", f"import {', '.join(modules)}"), ["torch", "iree.compiler"])


@pytest.mark.parametrize(
    "args", ["--help", "--version", "inspect {}/model", "init {}/model --devices 2", "plan {}/plan.yaml"]
)
def test_light_commands_load_neither_torch_nor_iree(tmp_path, args):
    write_sparse_llama(tmp_path / "model", layers=2)
    (tmp_path / "plan.yaml").write_text("weights: model\nparallel: {pipeline: 2, tensor: 2}\n")
    assert not within(loaded_by(SHARDC, *(word.format(tmp_path) for word in args.split())), HEAVY)


def test_running_with_text_loads_no_torch():
    loaded = loaded_by(SHARDC, "run", exported(), "--chat", "--prompt=Hello", "--max-new-tokens=1")
    assert "transformers.tokenization_utils_base" in loaded
    assert not within(loaded, ["torch", "iree.compiler"])


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    present = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "sharding").rglob("*.py")}
    assert set(listed) == {"shardc_cli", *present}
