"""Unit tests run on the installed engine with every patch on. KV_PATCHES=0 shows them fail on stock."""

import atexit
import importlib.util
import logging
import os
import sys

import pytest

from kv_patches.runtime import logger
from kv_patches.verify.harness import host

_exit_codes = []


def pytest_sessionfinish(exitstatus):
    _exit_codes.append(int(exitstatus))


@atexit.register
def exit_before_native_destructors():
    """The copy of libnl in NIXL's wheel can crash in its destructor, after every test has ended."""
    if _exit_codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_exit_codes[-1])


os.environ.setdefault("KV_PATCHES", "1")
if importlib.util.find_spec("vllm"):
    host.prepare()


class Log(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))

    @property
    def text(self):
        return "\n".join(self.messages)


@pytest.fixture
def log():
    """The package's warnings and errors alone. `caplog` would have the engine's too, or neither."""
    logger.addHandler(handler := Log())
    yield handler
    logger.removeHandler(handler)
