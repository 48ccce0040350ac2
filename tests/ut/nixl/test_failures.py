import itertools
from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import SETUP
from tests.ut.nixl.steps import any_policy, assert_load_failed, prefilled

pytestmark = pytest.mark.patch("worker.nixl-failures")
HYBRID = replace(SETUP, pool=32, windows=(None, 8))
any_model = pytest.mark.parametrize("setup", [SETUP, HYBRID], ids=["one group", "two groups"])


@any_model
@any_policy
def test_a_load_ends_once_after_its_last_read(fleet, setup, policy):
    prefill = fleet.start("kv_producer", replace(setup, tp=2))
    decode = fleet.start("kv_consumer", setup, kv_load_failure_policy=policy)
    for name, fails in zip("abcd", itertools.product((False, True), repeat=2), strict=True):
        client = decode.send(*prefilled(fleet, prefill, name, 17))
        with fleet.network.congested():
            reads = fleet.posted_reads(2)
            for read, is_failed in zip(reads, fails, strict=True):
                fleet.run(bool, steps=12)
                assert decode.taken_blocks
                if is_failed:
                    read.state = "ERR"
                else:
                    read.reader.land(read)
        fleet.check_drained(within_s=40)
        assert_load_failed(client, policy if any(fails) else "recompute")
        assert [read.releases for read in reads] == [1, 1]
        assert not decode.workers[0]._recving_metadata


@any_model
def test_a_failed_handshake_fails_the_request(fleet, setup):
    prefill, decode = fleet.start("kv_producer", setup), fleet.start("kv_consumer", setup)
    request = prefilled(fleet, prefill, "a")
    prefill.kill()
    assert_load_failed(fleet.ask(decode, *request))
    fleet.check_drained()


def test_a_failed_read_that_cannot_be_stopped_keeps_its_blocks(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.congested():
        [read] = fleet.posted_reads()
        read.state, read.releasable = "ERR", False
        fleet.run(bool, steps=10)
    assert client.failed
    assert decode.taken_blocks
    read.releasable = True
    assert fleet.run(lambda: not decode.taken_blocks)
    assert read.releases == 1


def test_nothing_is_kept_of_a_request_that_left_before_its_load(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    decode.abort(decode.send(*prefilled(fleet, prefill, "a")))
    assert fleet.through(prefill, decode, job("b", 10, 4)).is_right
    assert not decode.workers[0]._recving_metadata
