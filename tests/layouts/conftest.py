import pytest

from tests.support.bundles import export, scratch_folder
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def experts_apart():
    """Two ranks of unequal shares with three expert devices, and then a stage that keeps its own experts."""
    folder = scratch_folder()
    write_checkpoint(folder / "checkpoint", "qwen3_moe", tokenizer=True)
    stages = [
        {"layers": "0-2", "devices": [1, 2], "shares": [2, 1], "experts": {"devices": [0, 3, 4]}},
        {"layers": 3, "devices": [5]},
    ]
    return export(folder, "checkpoint", stages=stages)
