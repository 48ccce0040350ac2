from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.handoff.nixl import RoutedNixl
from kv_patches.verify.harness.handoff.pairs import SETUP

pytestmark = pytest.mark.patch("worker.window-hand-off")


@pytest.mark.parametrize("params", [None, {}, {"do_remote_decode": False}], ids=str)
def test_both_servers_of_a_window_model_serve_a_request_that_is_no_leg(params):
    with RoutedNixl(replace(SETUP, windows=(None, 8))) as pair:
        for server in (pair.prefill, pair.decode):
            assert pair.finish(pair.post(server, {"prompt": [12] * 12}, params)).outcome == "right"
        assert pair.taken_blocks() == (0, 0)
