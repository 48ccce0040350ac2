"""End-to-end tests start real servers. Run them under tools/loopback."""

import pytest

from tests.e2e import tiny_model


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.getoption("--device")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("model"))
