"""Run these under tools/loopback. With KV_PATCHES=0, the peers that should be patched are stock."""

import contextlib
import importlib.util
import os
import uuid

import pytest

from tests.e2e.omni_connectors.peers import Nursery


def nursery_fixture(setting):
    @pytest.fixture(scope="package")
    def nursery():
        for package in ("vllm_omni", "mooncake"):
            if not importlib.util.find_spec(package):
                pytest.skip(f"{package} is not installed")
        with contextlib.closing(Nursery(setting)) as started:
            yield started

    return nursery


patched_nursery = nursery_fixture(os.environ.get("KV_PATCHES", "1"))
stock_nursery = nursery_fixture("0")


@pytest.fixture
def patched(patched_nursery):
    yield patched_nursery
    patched_nursery.kill_peers()


@pytest.fixture
def stock(stock_nursery):
    yield stock_nursery
    stock_nursery.kill_peers()


class Files:
    """The files in /dev/shm whose names carry `tag`."""

    def __init__(self):
        self.tag = f"kvp{uuid.uuid4().hex[:12]}"

    def __call__(self):
        return [name for name in os.listdir("/dev/shm") if self.tag in name]


@pytest.fixture
def files():
    files = Files()
    yield files
    for name in files():
        os.unlink(f"/dev/shm/{name}")
