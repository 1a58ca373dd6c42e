"""Imports torch and transformers without the work that shardc does not need, a quarter of that time."""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from types import FrameType, ModuleType

from sharding.trace.replacing import replaced


def import_libraries() -> None:
    _import_torch()
    _import_list_of_models()
    _import_losses()


def _import_torch() -> None:
    """torch notes who registers each operator. To name a frame's module, `inspect` resolves all paths."""
    search = inspect.getmodule

    def module_of(item: object, file: str | None = None) -> ModuleType | None:
        own = sys.modules.get(item.f_globals.get("__name__", "")) if isinstance(item, FrameType) else None
        return own or search(item, file)

    with replaced(inspect, "getmodule", module_of):
        import_module("torch")


def _import_list_of_models() -> None:
    """The package reads every model's source for its names, and `models` would read it all again."""
    if "transformers.models" in sys.modules:
        return
    import transformers
    from transformers.utils import import_utils

    names = import_utils.create_import_structure_from_path(Path(transformers.__file__).with_name("models"))
    with replaced(import_utils, "create_import_structure_from_path", lambda _: names):
        import_module("transformers.models")


def _import_losses() -> None:
    """Every model imports them all. Those for training object detectors would import SciPy."""
    with replaced(import_module("transformers.utils"), "is_scipy_available", lambda: False):
        import_module("transformers.loss.loss_utils")
