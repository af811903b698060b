import pytest

from tests.dashboard.browser import CHROMIUM, DRIVER, chromium
from tests.dashboard.scene import Scene


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.fixture(scope="module")
def _chromium():
    if not (CHROMIUM and DRIVER):
        pytest.skip("needs chromium and chromedriver on the PATH")
    with chromium() as started:
        yield started


@pytest.fixture
def browser(_chromium):
    _chromium.emulate(1280)
    _chromium.complaints()
    yield _chromium
    _chromium.get("about:blank")
