"""Whatever a client or a peer puts in `kv_transfer_params`."""

import copy
import itertools
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.nixl import RoutedNixl
from kv_patches.verify.harness.handoff.pairs import SETUP

pytestmark = pytest.mark.patch("worker.nixl-parameters", "worker.mooncake-parameters")
MISSING = "missing"
# None of them is a host or a port, so no request is sent anywhere but to its own pair.
SCALARS = st.sampled_from([None, "", 0, -1, 1 << 40, 1.5, True, False])
VALUES = st.just(MISSING) | st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("10"), inner), max_leaves=4
)
NIXL_FIELDS = [
    *("do_remote_prefill", "do_remote_decode", "remote_block_ids", "remote_engine_id", "remote_request_id"),
    *(
        "remote_host",
        "remote_port",
        "tp_size",
        "pp_size",
        "dcp_size",
        "remote_num_tokens",
        "remote_block_size",
    ),
    *("remote_blocks_expiry_time", "remote_lease_extension", "remote_registration_generation"),
    *("kv_patches_prompt", "kv_patches_lease", "kv_patches_sample", "kv_patches_listed", "kv_patches_dcp"),
]
MOONCAKE_FIELDS = ["do_remote_prefill", "do_remote_decode", "transfer_id", "kv_patches_sample"]
_starts = itertools.count()


def changes_of(names):
    return st.dictionaries(st.sampled_from(names), VALUES, min_size=1, max_size=2)


def changed(params, changes):
    return {name: value for name, value in copy.deepcopy(params | changes).items() if value != MISSING}


def new_body():
    return {"prompt": [*divmod(next(_starts), 100), *range(8)], "max_tokens": 2}


def ends_well(pair, server, body, params, leaves):
    completion = pair.post(server, body, params)
    if leaves:
        completion.abort()
    else:
        assert pair.finish(completion).outcome in ("right", "error")


@pytest.mark.parametrize("stock", ["", "kv_producer"])
def test_a_nixl_decode_server_is_right_and_lives_whatever_becomes_of_a_hand_off(stock):
    with RoutedNixl(replace(SETUP, pool=512), stock) as pair:

        @settings(max_examples=40)
        @given(changes_of(NIXL_FIELDS), st.booleans())
        @example({"remote_block_ids": None}, False)
        @example({"remote_block_ids": [[]]}, False)
        @example({"remote_block_ids": [[1]]}, False)
        @example({"remote_block_ids": [[1, 2, 3], [4]]}, False)
        @example({"remote_block_ids": [[1 << 20] * 3]}, False)
        @example({"remote_request_id": MISSING}, False)
        @example({"remote_request_id": MISSING}, True)
        def check(changes, leaves):
            body = new_body()
            ends_well(pair, pair.decode, body, changed(pair.hand_off(body), changes), leaves)

        check()
        with pair.counting_prefill() as chunks:
            assert (pair.route(new_body()).outcome, chunks) == ("right", [1])
        pair.fleet.check_drained(within_s=600)


def test_block_ids_that_have_been_changed_on_the_way_are_not_read():
    with RoutedNixl() as pair:
        body = new_body()
        hand_off = pair.hand_off(body)
        hand_off["remote_block_ids"][0].reverse()
        assert pair.finish(pair.post(pair.decode, body, hand_off)).outcome == "right"
        assert pair.taken_blocks() == (0, 0)


def test_a_mooncake_prefill_server_is_right_and_lives_whatever_it_is_sent():
    with RoutedMooncake(replace(SETUP, pool=512)) as pair:

        @settings(max_examples=40)
        @given(changes_of(MOONCAKE_FIELDS), st.booleans(), st.booleans())
        @example({"transfer_id": ["x"]}, False, True)
        def check(changes, is_misrouted, leaves):
            ends_well(pair, pair.prefill, new_body(), changed(pair.legs()[is_misrouted], changes), leaves)

        check()
        assert pair.route(new_body()).outcome == "right"
