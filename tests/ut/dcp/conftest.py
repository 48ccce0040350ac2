import logging

import pytest


@pytest.fixture
def log():
    """The package's warnings and errors. vLLM's logger does not pass them on to pytest's."""
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("vllm.kv_patches")
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
