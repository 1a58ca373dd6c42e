import gc
import os

import pytest

# These would change what the command line prints. Its consoles read them on import, before any fixture.
for name in ("GITHUB_ACTIONS", "FORCE_COLOR", "TTY_COMPATIBLE"):
    os.environ.pop(name, None)

# The tests run side by side, where torch's waiting threads and frequent collections only cost time.
os.environ["OMP_NUM_THREADS"] = "1"
gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    """Vulkan goes last: once opened, Mesa's software device keeps polling on every core."""
    items.sort(key=lambda item: "vulkan" in item.name)


@pytest.fixture(scope="session", autouse=True)
def shared_compile_cache(tmp_path_factory):
    """One cache for the whole run: never the user's own, and no module is compiled twice by two workers."""
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDC_CACHE", str(run_folder / "compile-cache"))
        yield
