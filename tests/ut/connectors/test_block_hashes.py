"""The block hashes that the offloading connectors and the stores key by, as a real engine core makes them."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.lora.request import LoRARequest

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.cache.offloading import OffloadingSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server import core, media
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.simulation import Scenario

pytestmark = pytest.mark.patch("worker.cache-keys")

SETUP = engine.Setup(max_loras=2, encoder_cache=16, prefix_caching=True)
PLAIN = job("a", 7, 6)


@pytest.fixture(scope="module")
def offloading():
    return OffloadingSimulation(Scenario(SETUP, ()), CacheOptions()).server


def hashes(server, **fields):
    """Of two blocks. The second fills with the first token of the answer."""
    request, _ = server.core.preprocess_add_request(
        core.message(PLAIN.request(0) | {"arrival_time": 0.0} | fields)
    )
    request.append_output_token_ids(1)
    return request.block_hashes


def adapter(name, path):
    return {"lora_request": LoRARequest(name, 1, path)}


def images(*each):
    return {"mm_features": [media.feature(Image(*image)) for image in each]}


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        (adapter("red", "first"), adapter("red", "second"), 0),
        (adapter("red", "first"), {"cache_salt": "red"}, 0),
        (images((4, 1, 1), (5, 2, 3)), images((4, 1, 2), (5, 2, 3)), 1),
        (images((4, 2, 1)), images((5, 2, 1)), 1),
    ],
    ids=["adapter's path", "salt", "image before the last", "image's place"],
)
def test_two_requests_share_only_the_blocks_whose_kv_is_the_same(offloading, one, other, shared):
    assert hashes(offloading, **one) == hashes(offloading, **one)
    assert len({*hashes(offloading, **one)} & {*hashes(offloading, **other)}) == shared


@pytest.mark.parametrize("fields", [{}, {"cache_salt": "tenant"}], ids=["plain", "salt"])
def test_a_request_with_no_adapter_and_no_media_keeps_its_hashes(offloading, fields):
    assert hashes(offloading, **fields) == hashes(core.Server(replace(SETUP, transfer=None)), **fields)


def test_a_server_with_no_cache_keeps_an_adapters_hashes():
    fields = adapter("red", "first")
    direct = engine.make_request(SETUP, "a", [*PLAIN.prompt, 1], 1, **fields)
    assert hashes(core.Server(replace(SETUP, transfer=None)), **fields) == direct.block_hashes
