import pytest


@pytest.fixture
def rig():
    from kv_patches.verify.harness.omni_connectors import Rig

    with Rig() as rig:
        yield rig


@pytest.fixture
def log(caplog):
    """vLLM's loggers do not propagate to pytest's handler."""
    from kv_patches.runtime import logger

    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
