import pytest

from tests.support.bundles import exported


@pytest.fixture(scope="module")
def bundle():
    return exported("llama", pipeline=2, tensor=2)
