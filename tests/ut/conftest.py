"""Unit tests run on the installed engine with every patch on. KV_PATCHES=0 shows them fail on stock."""

import importlib.util
import logging
import os

import pytest

from kv_patches.runtime import logger
from kv_patches.verify.harness import host

os.environ.setdefault("KV_PATCHES", "1")
if importlib.util.find_spec("vllm"):
    host.prepare()


@pytest.fixture
def log(caplog):
    """The package's warnings and errors. vLLM's logger does not pass them on to pytest's."""
    caplog.handler.setLevel(logging.WARNING)
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
