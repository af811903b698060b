from functools import partial

import pytest

from tests.compatibility import sources


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    sources.check_out(sources.FIRST_RELEASE_COMMIT, folder)
    return partial(sources.use, folder)


@pytest.fixture
def today():
    return sources.use
