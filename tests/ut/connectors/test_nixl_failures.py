import itertools
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.reports import nixl
from kv_patches.verify.harness.reports.decoder import ONE_GROUP, TWO_GROUPS, Decoder, Ending, poll

pytestmark = pytest.mark.patch("worker.nixl-failures")
any_model = pytest.mark.parametrize("windows", [ONE_GROUP, TWO_GROUPS])


@any_model
@pytest.mark.parametrize("states", list(itertools.product(("DONE", "ERR"), repeat=2)))
@pytest.mark.parametrize(("policy", "failed"), [("fail", Ending.ERROR), ("recompute", Ending.RECOMPUTED)])
def test_a_load_ends_once_after_its_last_read(windows, states, policy, failed):
    decoder = Decoder(windows, policy)
    connector = nixl.make_connector(decoder)
    [bystander] = nixl.start_reads(connector, "b", decoder.admit("b"))
    reads = nixl.start_reads(connector, "a", decoder.admit("a"), count=2)
    for read, state in zip(reads, states, strict=True):
        read.state = state
        decoder.hear(report := poll(connector))
        assert report.finished_recving == ({"a"} if read is reads[-1] else set())
    bystander.state = "DONE"
    decoder.hear(poll(connector))
    assert decoder.endings == {"a": failed if "ERR" in states else Ending.RESUMED, "b": Ending.RESUMED}
    assert decoder.is_idle
    assert [read.releases for read in reads] == [1, 1]
    assert not connector.connector_worker._recving_metadata


@any_model
def test_a_failed_handshake_fails_the_request(windows):
    decoder = Decoder(windows)
    connector = nixl.make_connector(decoder)
    connector.connector_worker._nixl_handshake = mock.Mock(side_effect=TimeoutError)
    connector.bind_connector_metadata(nixl.metadata_of("a", decoder.admit("a")))
    connector.start_load_kv(None)
    decoder.follow(connector)
    assert decoder.endings == {"a": Ending.ERROR}
    assert decoder.is_idle


def test_a_failed_read_that_cannot_be_stopped_keeps_its_blocks():
    decoder = Decoder()
    connector = nixl.make_connector(decoder)
    [read] = nixl.start_reads(connector, "a", decoder.admit("a"))
    read.state, read.releasable = "ERR", False
    decoder.hear(poll(connector))
    assert decoder.endings == {"a": Ending.ERROR}
    assert not decoder.is_idle
    read.releasable = True
    decoder.hear(poll(connector))
    assert decoder.is_idle
    assert read.releases == 1


def test_the_null_block_is_never_reported():
    connector = nixl.make_connector(Decoder(TWO_GROUPS))
    [read] = nixl.start_reads(connector, "a", [[5, 6], [0, 7]])
    read.state = "ERR"
    assert poll(connector).invalid_block_ids == {5, 6, 7}
