"""Real bytes through vllm-ascend's connector, in layouts that can be served."""

import inspect

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.connectors.ascend_mooncake import groups, puller
from kv_patches.connectors.ascend_mooncake.puller import Scope
from kv_patches.dcp.layout import Group, Kind
from kv_patches.verify.harness.dcp.caches import EMPTY, INDEXER_IS_A_LAYER, ONE_CACHE_GROUP, Model
from kv_patches.verify.harness.dcp.deployment import deploy
from kv_patches.verify.harness.dcp.servers import DCP_SPANS_PCP, engine
from tests.ut.dcp.layouts import GQA, GQA_MAMBA, MLA, MLA_MAMBA, SPARSE, grid, name, runnable, side

with_cache_groups = pytest.mark.skipif(ONE_CACHE_GROUP, reason="this release has one plain kind of cache")
MODELS = [MLA, GQA, SPARSE, *[MLA_MAMBA] * (not ONE_CACHE_GROUP)]


def check(model, prefill, decode, **options):
    span = decode.block_size * decode.dcp
    with deploy(model, prefill, decode, **options) as deployment:
        assert deployment.transfer(75).faults == []
        assert deployment.transfer(2 * span + 11, cached=span).faults == []
        assert deployment.transfer(3).faults == []


QUICK = grid((1, 2)) + grid((4,), pps=(1,))


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in grid((1, 2, 4))],
    ids=name,
)
def test_kv_arrives_whole(model, prefill, decode):
    check(model, prefill, decode)


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    runnable(
        [
            (MLA, side(2, 2, block_size=16), side(2)),
            (MLA, side(2, 2, block_size=16), side(2, 2)),
            (MLA, side(2, block_size=24), side(2, 2, block_size=16)),
            (SPARSE, side(2, 2), side(1, block_size=16)),
            (SPARSE, side(2, block_size=16), side(2, 2)),
            (GQA, side(2, block_size=16), side(1, block_size=16)),
            (GQA_MAMBA, side(4, 2, block_size=32), side(1, block_size=16)),
            (Model(heads=8), side(4, pp=2), side(2)),
            (Model(indexer=True, padded=True), side(2, 2), side(1)),
            (MLA_MAMBA, side(16, 4), side(8, 8)),
            (MLA, side(16), side(4)),
            (MLA, side(3), side(2, 2)),
            (MLA, side(6, 3), side(4, 2)),
            (Model(heads=4), side(8, 2, pp=2), side(1)),
            (Model(kernel_size=16), side(2, 2, block_size=16), side(2, block_size=16)),
        ]
    ),
    ids=name,
)
def test_kv_arrives_whole_with_odd_sizes_and_smaller_kernel_blocks(model, prefill, decode):
    check(model, prefill, decode)


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        (GQA_MAMBA, side(2, block_size=32), side(2, block_size=32)),
        (GQA_MAMBA, side(4, 2, block_size=16), side(1, block_size=32)),
        (MLA_MAMBA, side(2, 2, block_size=16), side(2, 2, block_size=16)),
        (MLA_MAMBA, side(4), side(4, 4, block_size=16)),
        (Model(indexer=True, state=True), side(2, pp=2), side(2, 2, block_size=24)),
    ],
    ids=name,
)
@with_cache_groups
def test_a_hybrid_models_new_blocks_are_overwritten_whole_and_no_others(model, prefill, decode):
    """The scheduler zeroes none of them. The prefill side has zeroed the blocks of its request alone."""
    span = decode.block_size * decode.dcp

    def blocks_of(rank):
        caches = rank.caches
        layers = (tensors for layer, tensors in caches.tensors.items() if not layer.endswith("state"))
        return [tensor.unflatten(0, (caches.blocks, -1)) for tensors in layers for tensor in tensors]

    with deploy(model, prefill, decode, blocks=40) as deployment:
        for tokens, cached in (4, 0), (2 * span + 3, span), (span + 1, 0), (2 * span, 0):

            def zero_the_prefill_side(params):
                for rank in deployment.prefill.ranks:
                    for blocks in blocks_of(rank):
                        for block in params["remote_block_ids"][0]:
                            blocks[block][blocks[block] == EMPTY] = 0

            assert deployment.transfer(tokens, cached, edit_params=zero_the_prefill_side).faults == []
            new = deployment.tables(deployment.decode, tokens - 1, "random")[0][cached // span :]
            for rank in deployment.decode.ranks:
                for blocks in blocks_of(rank):
                    written = (blocks != EMPTY).flatten(1)
                    assert written[new].all()
                    assert written.any(dim=1).sum() == len(new)


@with_cache_groups
def test_a_prefill_rank_with_one_reader_of_its_state_and_another_of_its_heads_waits_for_both():
    with deploy(GQA_MAMBA, side(8, pp=2), side(4)) as deployment:
        assert [fault for _ in range(4) for fault in deployment.transfer(20).faults] == []


@with_cache_groups
def test_adjacent_indexer_rows_with_padding_between_them_are_not_merged():
    with deploy(Model(indexer=True, padded=True), side(2, 2), side(1)) as deployment:
        assert deployment.transfer(75, order="ascending").faults == []


@pytest.mark.parametrize("dcp", [1, 4])
def test_ranks_are_found_on_several_nodes_in_a_later_dp_replica(dcp):
    check(MLA, side(4, dcp), side(2), dp_rank=2, nodes=2)


def test_the_request_names_the_prefill_tp_if_it_is_not_the_configured_one():
    check(GQA, side(4), side(1), configured_tp=2)


@pytest.mark.parametrize(("prefill", "decode"), [(side(4, 2), side(2, 2)), (side(4), side(2))], ids=name)
def test_a_request_rejected_before_allocation_releases_the_prefill_side(prefill, decode):
    with deploy(SPARSE if prefill.dcp == 1 else MLA, prefill, decode) as deployment:
        assert deployment.transfer(40, rejected=True).faults == []


@pytest.mark.parametrize("prefill", [side(2), side(2, 2)], ids=name)
@with_cache_groups
def test_a_whole_prompt_hit_reads_nothing_and_releases_the_prefill_side(prefill):
    with deploy(MLA_MAMBA, prefill, side(1)) as deployment:
        audit = deployment.transfer(9, cached=8)
    assert (audit.faults, audit.descriptors) == ([], 0)


def test_a_prefix_hit_needs_no_full_block_table():
    def forget(metadata):
        for meta in metadata.requests.values():
            meta.local_full_block_ids = ()

    with deploy(SPARSE, side(2), side(2, 2)) as deployment:
        assert deployment.transfer(70, cached=32, edit_metadata=forget).faults == []


@pytest.mark.skipif(not ONE_CACHE_GROUP, reason="later releases send the hit themselves")
def test_a_prefix_hit_is_found_under_a_scheduler_that_lacks_the_package():
    def forget(metadata):
        for meta in metadata.requests.values():
            del meta.num_computed_tokens

    with deploy(MLA, side(2), side(2, 2)) as deployment:
        assert deployment.transfer(70, cached=32, edit_metadata=forget).faults == []


@pytest.mark.skipif(not ONE_CACHE_GROUP, reason="later releases hand off the prompt's blocks alone")
def test_a_block_that_the_prefill_side_took_for_draft_tokens_shifts_nothing():
    with deploy(MLA, side(2), side(2)) as deployment:
        assert deployment.transfer(16, edit_params=lambda p: p["remote_block_ids"].append(0)).faults == []


@pytest.mark.skipif(ONE_CACHE_GROUP or INDEXER_IS_A_LAYER, reason="only 0.23 has such an indexer")
@pytest.mark.parametrize(("scope", "dcp"), [(Scope.DCP, 1), (Scope.NO_DCP, 2)])
def test_the_stock_planners_tasks_still_bring_an_indexer_that_is_in_the_attention_layers(
    scope, dcp, monkeypatch
):
    monkeypatch.setattr(puller, "SCOPES", {scope})
    check(SPARSE, side(2, dcp), side(2, dcp))


def test_a_prompt_with_the_first_output_token_added_is_served():
    def add_a_token(metadata):
        for meta in metadata.requests.values():
            meta.num_external_tokens += 1

    with deploy(MLA, side(2), side(2)) as deployment:
        assert deployment.transfer(16, edit_metadata=add_a_token).faults == []


@pytest.mark.parametrize("order", ["ascending", "descending"])
def test_a_run_of_blocks_is_one_descriptor_for_each_tensor(order):
    with deploy(MLA, side(2, 2), side(2, 2)) as deployment:
        audit = deployment.transfer(160, order=order)
    ranks, layers, tensors = 2, 4, 2
    assert (audit.faults, audit.descriptors) == ([], ranks * layers * tensors)


def test_a_decode_rank_keeps_nothing_of_a_finished_request():
    with deploy(MLA, side(4, 2), side(4)) as deployment:
        assert deployment.transfer(40).faults == []
        for thread in (rank.worker.kv_recv_thread for rank in deployment.decode.ranks):
            assert not thread.proc_not_transfer_request
            assert not thread.task_tracker.reqs_to_process


@pytest.mark.skipif(not DCP_SPANS_PCP, reason="this release shards over PCP")
@pytest.mark.parametrize("model", MODELS, ids=name)
@pytest.mark.parametrize("prefill", [side(2, 1, pcp=2), side(2, 2, pcp=2), side(4, 4, pcp=2)], ids=name)
def test_kv_arrives_whole_from_a_prefill_server_with_pcp(model, prefill):
    check(model, prefill, side(2, 1 if model.heads else 2))


@pytest.mark.skipif(not DCP_SPANS_PCP, reason="this release shards over PCP")
def test_kv_arrives_whole_from_a_dcp_group_that_spans_all_of_tp_and_pcp():
    check(MODELS[0], side(2, 4, pcp=2), side(2, 2))


@pytest.mark.skipif(
    not hasattr(engine, "is_dcp_replicated_attention_group"), reason="DCP shards all attention"
)
def test_attention_that_dcp_leaves_whole_arrives_whole():
    check(Model(heads=2, spec_fields={"dcp_sharded": False}), side(4, 2), side(2, 2), blocks=32)


def tasks(deployment, params, tokens, start_load_kv):
    """What each decode rank gives its receiving thread."""
    found = []
    metadata = deployment.admit(
        dict(params), tokens, 0, deployment.tables(deployment.decode, tokens, "descending")
    )
    for rank in deployment.decode.ranks:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rank.worker.kv_recv_thread, "add_request", lambda **task: found.append(task))
            start_load_kv(rank.worker, metadata)
    return found


def is_stock(deployment, tokens=64):
    params = deployment.hand_off(tokens, "descending", fill=False)
    start_load_kv = engine.MooncakeConnectorWorker.start_load_kv
    patched = tasks(deployment, params, tokens, start_load_kv)
    stock = tasks(deployment, params, tokens, inspect.unwrap(start_load_kv))
    assert stock
    return patched == stock


@pytest.mark.skipif(DCP_SPANS_PCP, reason="the planner covers PCP on this release")
@pytest.mark.parametrize("model", [each for each in MODELS if each != SPARSE], ids=name)
@pytest.mark.parametrize("prefill", [side(2, pcp=2), side(4, 2, pcp=2), side(2, pcp=4)], ids=name)
def test_pcp_plans_equal_stock_with_one_warning(model, prefill, log):
    with deploy(model, prefill, side(1)) as deployment:
        assert is_stock(deployment)
        assert is_stock(deployment)
    assert len([line for line in log.messages if "PCP" in line]) == 1


@pytest.mark.parametrize(("scope", "dcp"), [(Scope.DCP, 2), (Scope.NO_DCP, 1)])
def test_each_patch_can_be_turned_off_alone(scope, dcp, monkeypatch):
    monkeypatch.setattr(puller, "SCOPES", {*Scope} - {scope})
    with deploy(MLA, side(2, dcp), side(2, dcp)) as off, deploy(MLA, side(2, 3 - dcp), side(2)) as on:
        assert is_stock(off)
        assert not is_stock(on)


@with_cache_groups
def test_a_cache_kind_that_the_planner_does_not_know_goes_to_the_stock_code(monkeypatch, log):
    from vllm_ascend.core import kv_cache_interface

    novel = type("NovelSpec", (kv_cache_interface.AscendMLAAttentionSpec,), {})
    monkeypatch.setattr(kv_cache_interface, "AscendMLAAttentionSpec", novel)
    with deploy(MLA, side(2, 2), side(1)) as deployment:
        assert deployment.transfer(40).faults == []
        assert is_stock(deployment)
    assert len([line for line in log.messages if "no rule for NovelSpec" in line]) == 1


@with_cache_groups
def test_a_pair_in_which_only_a_draft_models_heads_do_not_fit_goes_to_the_stock_code(monkeypatch, log):
    describe, draft = groups.describe, Group(Kind.ATTENTION, heads=8, kernel_size=8)
    monkeypatch.setattr(groups, "describe", lambda worker: (*describe(worker), draft))
    with deploy(MLA, side(2, 2), side(2, 2)) as deployment:
        assert deployment.transfer(40).faults == []
        assert is_stock(deployment)
    assert "the stock code plans transfers from TP2/DCP2" in log.text
