"""What a healthy NIXL pair does, with the patches or without."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, SETUP, Fleet


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp", "beside"), [(1, 1, None), (1, 2, []), (2, 1, None)], ids=str
)
def test_the_answer_comes_from_the_prefill_servers_blocks(prefill_tp, decode_tp, beside):
    with Fleet() as fleet:
        prefill = fleet.start("kv_producer", replace(SETUP, tp=prefill_tp), beside=beside)
        decode = fleet.start("kv_consumer", replace(SETUP, tp=decode_tp), beside=beside)
        assert fleet.through(prefill, decode, job("a", 10, 4)).is_right
        fleet.check_drained()

        work = job("b", 10, 4)
        hand_off = fleet.ask(prefill, work, REMOTE_DECODE).hand_off
        [layer] = prefill.server.executor.stages[0].model.stack
        layer.shards[-1][:, -1] = 0
        assert fleet.ask(decode, work, hand_off).complaint()
