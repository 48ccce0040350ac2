"""A model with recurrent layers or a window, prefix caching and a connector, on the real runners."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.engine import proved
from kv_patches.runtime import wrap
from kv_patches.verify import Fault
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import prepare
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("scheduler.hybrid-hits")

SETUP = Setup(recurrent=True, prefix_caching=True, async_scheduling=False, transfer=peer.transfer())
LONG = job("long", 0, 1, prompt=tuple(range(18)))
"""It leaves attention blocks for 16 tokens, and a state only for the last of them."""
looks_up_by_group = pytest.mark.skipif(before("0.24"), reason="a hit is always what every group has")


def local_hits(length, transfers=peer.NO_TRANSFERS, params=None, **options):
    """The hits with which the connector is asked about a second request, whose answer must be right."""
    second = job("second", 0, 3, transfers, prompt=tuple(range(length)), arrives=3, **options)
    run, hits = prepare(SETUP, LONG, second), []

    def note(match, request, num_computed_tokens):
        hits.extend([num_computed_tokens] * (request.request_id == "second"))
        return match(request, num_computed_tokens)

    def add(inner, request):
        request.kv_transfer_params = params if request.request_id == "second" else None
        inner(request)

    wrap(run.scheduler.connector, "get_num_new_matched_tokens", note)
    wrap(run.scheduler, "add_request", add)
    run.run()
    return hits


def test_a_hit_that_every_group_has_is_kept():
    assert local_hits(19) == [16]


def test_a_hit_without_its_state_is_computed_again():
    assert local_hits(11) == [0]


@looks_up_by_group
def test_a_request_from_a_prefill_server_keeps_its_attention_blocks():
    assert local_hits(11, peer.Transfers(peer.Load(10)), {"do_remote_prefill": True}) == [8]


@looks_up_by_group
def test_a_request_from_a_prefill_server_that_loads_nothing_looks_up_again():
    assert local_hits(11, params={"do_remote_prefill": True}) == [8, 0]


def test_a_request_for_prompt_logprobs_takes_no_hit():
    assert local_hits(19, prompt_logprobs=True) == [0]


def test_a_request_that_reuses_an_id_does_not_go_on_from_the_last_ones_state():
    prepare(SETUP, LONG, job("short", 3, 2, request_id="long", arrives=4)).run()


@pytest.mark.parametrize("loaded", [5, 11, 14])
def test_a_load_that_ends_within_a_block_leaves_no_wrong_state_in_the_prefix_cache(loaded):
    first = job("first", 0, 1, peer.Transfers(peer.Load(loaded)), prompt=tuple(range(23)))
    again = job("again", 0, 3, prompt=tuple(range(loaded + 4 - loaded % 4 + 1)), arrives=12)
    prepare(SETUP, first, again).run()


@pytest.mark.skipif(not before("0.23"), reason="the scheduler takes a load for such a model")
def test_a_load_that_would_kill_the_scheduler_fails_its_request_if_it_cannot_be_declined(monkeypatch, log):
    monkeypatch.setattr(proved, "DECLINED", set())
    run = prepare(SETUP, job("loads", 11, 1, peer.Transfers(peer.Load(8))), job("plain", 6, 3))
    with pytest.raises(Fault, match="request loads ended with an error"):
        run.run()
    assert run.errors == {"loads"}
    assert all(client.done for client in run.clients)
    assert "--no-enable-prefix-caching" in log.text


def test_a_turn_that_starts_within_a_block_leaves_no_wrong_state_in_the_prefix_cache():
    session = job("session", 0, 1, prompt=tuple(range(6)), later_chunks=(tuple(range(6, 15)),))
    again = job("again", 0, 3, prompt=tuple(range(9)), arrives=12)
    prepare(replace(SETUP, transfer=None), session, again).run()


@pytest.mark.parametrize("is_sync", [False, True])
@pytest.mark.parametrize("pool", [6, 7, 9])
def test_a_load_takes_no_block_of_another_groups_hit(pool, is_sync):
    setup = replace(SETUP, recurrent=False, windows=(None, 6), pool=pool)
    load = peer.Transfers(peer.Load(8, sync=is_sync))
    second = job("b", 0, 2, load, prompt=(*range(4), *range(9, 16)), arrives=9)
    prepare(setup, job("a", 0, 5, prompt=tuple(range(5))), second).run()
