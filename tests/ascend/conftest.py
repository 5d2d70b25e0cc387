import pytest

from tests.ascend import stand_in


@pytest.fixture(scope="module", autouse=True)
def _install_torch_npu():
    with stand_in.installed():
        yield


@pytest.fixture
def calls():
    stand_in.calls.clear()
    return stand_in.calls
