"""Real bytes through vLLM's own MooncakeConnector."""

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake")

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as engine

from kv_patches.connectors.mooncake.pairing import Sharding
from kv_patches.transfer.refusals import REFUSED
from kv_patches.verify.harness.mooncake.sharded import RanksAfterPull, ShardedPair

UNEQUAL_TP = pytest.mark.skipif(not hasattr(engine, "_get_tp_ratio"), reason="this release needs equal TP")


def transfer(prefill, decode, stock=()):
    with ShardedPair(Sharding(*prefill), Sharding(*decode)) as pair:
        for rank in (rank for side in stock for rank in getattr(pair, side)):
            rank.worker._encoder = msgspec.msgpack.Encoder()
            rank.worker._xfer_meta_decoder = msgspec.msgpack.Decoder(engine.MooncakeXferMetadata)
        return pair.transfer()


@pytest.mark.parametrize(
    ("prefill", "decode", "reason"),
    [
        ((2, 1, 1), (2, 2, 1), "decode_context_parallel_size"),
        ((2, 2, 16), (2, 1, 16), "decode_context_parallel_size"),
        ((4, 2, 16), (4, 4, 16), "decode_context_parallel_size"),
        ((2, 2, 1), (2, 2, 16), "cp_kv_cache_interleave_size"),
        pytest.param((4, 2, 1), (2, 2, 1), "same TP", marks=UNEQUAL_TP),
        pytest.param((2, 2, 1), (4, 2, 1), "same TP", marks=UNEQUAL_TP),
    ],
)
def test_ranks_that_hold_different_tokens_end_in_a_load_error(prefill, decode, reason, log):
    before, ranks = REFUSED.count, {*range(decode[0])}
    assert transfer(prefill, decode) == RanksAfterPull(
        finished=ranks, failed=ranks, released={*range(prefill[0])}
    )
    assert reason in log.messages[0]
    assert REFUSED.count == before + 1


@pytest.mark.parametrize(
    ("prefill", "decode", "stock"),
    [
        ((2, 1, 1), (2, 1, 16), ()),
        ((2, 2, 1), (2, 2, 1), ()),
        ((2, 2, 16), (2, 2, 16), ("prefill",)),
        ((2, 2, 16), (2, 2, 16), ("decode",)),
        pytest.param((4, 1, 1), (2, 1, 1), (), marks=UNEQUAL_TP),
        pytest.param((6, 2, 1), (2, 2, 1), (), marks=UNEQUAL_TP),
    ],
)
def test_what_stock_serves_is_still_served_also_with_a_stock_peer(prefill, decode, stock):
    ranks = {*range(decode[0])}
    assert transfer(prefill, decode, stock) == RanksAfterPull(
        ranks, written=ranks, released={*range(prefill[0])}
    )
