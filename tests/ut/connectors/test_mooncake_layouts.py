"""Real bytes between servers that are laid out differently, through vLLM's MooncakeConnector."""

import itertools
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake")

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.mooncake import ranks
from kv_patches.verify.harness.mooncake.fleet import LegResult, MooncakeFleet, prompt
from kv_patches.verify.harness.mooncake.ranks import CacheShape

pytestmark = pytest.mark.patch("worker.mooncake-layouts")
PP = pytest.mark.skipif(not ranks.TAKES_PP, reason="this release takes no PP")
PAGES = pytest.mark.skipif(not ranks.TAKES_STATE, reason="this release does not know its layers' pages")
MLA = CacheShape(heads=1, is_mla=True)


def results(fleet, prefill, decode):
    """The second prompt has the first one's start, which both servers have cached by then."""
    found = set()
    for length in (10, 21):
        prefill.prefill(f"of{length}", prompt(1, length))
        found.add(fleet.result(decode.decode(f"of{length}", prompt(1, length), prefill)))
    fleet.check_drained()
    return found


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [(CacheShape(2), (1, 2, 4, 8)), (CacheShape(4), (1, 2, 8)), (CacheShape(1), (1, 2)), (MLA, (1, 4))],
    ids=["2 heads", "4 heads", "1 head", "MLA"],
)
def test_every_pair_of_tp_sizes_gets_each_head(shape, sizes):
    with MooncakeFleet(shape) as fleet:
        producers = [fleet.start("kv_producer", tp=tp) for tp in sizes]
        consumers = [fleet.start("kv_consumer", tp=tp, prefix_caching=False) for tp in sizes]
        for number, (prefill, decode) in enumerate(itertools.product(producers, consumers)):
            assert fleet.through(prefill, decode, number) is LegResult.RIGHT, (
                prefill.setup.tp,
                decode.setup.tp,
            )
        fleet.check_drained()


@PP
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ((1, 4), (1, 2)),
        ((1, 2), (1, 4)),
        ((1, 1), (1, 3)),
        ((1, 3), (1, 2)),
        ((1, 2), (1, 1)),
        ((4, 2), (1, 3)),
        ((1, 3), (4, 2)),
    ],
    ids=str,
)
def test_unequal_pp_gets_each_layer_and_frees_after_the_last_stage(prefill, decode):
    with MooncakeFleet(is_child=prefill[1] == 3) as fleet:
        fleet.loop.write_s = itertools.cycle([0.001, 0.03, 0.06]).__next__
        sides = zip(("kv_producer", "kv_consumer"), (prefill, decode), strict=True)
        servers = [fleet.start(role, tp=tp, pp=pp) for role, (tp, pp) in sides]
        assert results(fleet, *servers) == {LegResult.RIGHT}


@pytest.mark.skipif(not ranks.TAKES_KERNEL_BLOCKS, reason="this release does not start with such blocks")
@pytest.mark.parametrize("shape", [MLA, CacheShape()], ids=["MLA", "GQA"])
def test_a_block_of_two_kernel_blocks_does_not_overwrite_its_neighbour(shape):
    with MooncakeFleet(shape._replace(kernel_blocks=2)) as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        fleet.loop.write_s = lambda: 0.05
        prefill.prefill("a", prompt(1, 8))
        legs = [decode.decode("a", prompt(1, 8), prefill)]
        fleet.step()
        legs.append(decode.send(prompt(2), max_tokens=20))
        assert [fleet.result(each, 60) for each in legs] == [LegResult.RIGHT] * 2


@PAGES
@pytest.mark.parametrize(
    ("shape", "reason"), [(CacheShape(is_state=True), "Mamba state"), (CacheShape(padding=32), "padded")]
)
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)])
def test_pages_that_cannot_be_cut_end_in_a_load_error_with_the_reason(shape, reason, sizes, log):
    with MooncakeFleet(shape) as fleet:
        prefill, decode = fleet.start("kv_producer", tp=sizes[0]), fleet.start("kv_consumer", tp=sizes[1])
        assert fleet.through(prefill, decode, 1) is LegResult.ERROR
    assert reason in log.text


@PAGES
def test_mamba_state_is_served_with_equal_tp():
    with MooncakeFleet(CacheShape(is_state=True)) as fleet:
        servers = fleet.start("kv_producer", tp=2), fleet.start("kv_consumer", tp=2)
        assert results(fleet, *servers) == {LegResult.RIGHT}


def test_another_block_size_is_an_error_also_with_replicated_heads():
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer", tp=4), fleet.start("kv_consumer", block_size=8)
        assert fleet.through(prefill, decode, 1) is LegResult.ERROR


@pytest.mark.patch("worker.mooncake-parameters")
@pytest.mark.parametrize("shape", [MLA, CacheShape(1), CacheShape()], ids=["MLA", "1 head", "GQA"])
def test_larger_blocks_on_the_decode_server_are_an_error_with_equal_tp(shape):
    with MooncakeFleet(shape) as fleet:
        prefill, decode = fleet.start("kv_producer", tp=2), fleet.start("kv_consumer", tp=2, block_size=8)
        assert fleet.through(prefill, decode, 1) is LegResult.ERROR


@pytest.mark.skipif(not ranks.TAKES_UNEQUAL_TP, reason="this release's pull does not show its blocks' length")
@pytest.mark.parametrize("shape", [MLA, CacheShape(1)], ids=["MLA", "1 head"])
def test_a_stock_decode_servers_larger_blocks_are_known_by_their_length(shape):
    with MooncakeFleet(shape) as fleet:
        prefill, decode = fleet.start("kv_producer", tp=2), fleet.start("kv_consumer", tp=2, block_size=8)
        for rank in decode.ranks:
            getattr(rank.worker._encoder, "fills", {}).clear()
        assert fleet.through(prefill, decode, 1) is LegResult.ERROR


@pytest.mark.patch("worker.mooncake-parameters")
@pytest.mark.parametrize(
    ("prefill", "decode", "result"),
    [
        (("NHD", 1), ("NHD", 1), LegResult.RIGHT),
        (("NHD", 2), ("HND", 2), LegResult.RIGHT),
        (("NHD", 1), ("HND", 1), LegResult.ERROR),
        (("HND", 1), ("NHD", 1), LegResult.ERROR),
        (("NHD", 1), ("NHD", 2), LegResult.ERROR),
        (("NHD", 2), ("NHD", 1), LegResult.ERROR),
    ],
    ids=str,
)
def test_pages_with_their_tokens_first_go_only_whole_into_such_pages(prefill, decode, result):
    with MooncakeFleet() as fleet:
        servers = []
        for role, (order, tp) in (("kv_producer", prefill), ("kv_consumer", decode)):
            fleet.shape = CacheShape(order=order)
            servers.append(fleet.start(role, tp=tp))
        assert fleet.through(*servers, 1) is result


@pytest.mark.patch("worker.mooncake-startup")
@pytest.mark.parametrize(("nodes", "host"), [(1, "127.0.0.1"), (2, "first-node")])
def test_all_workers_of_an_engine_register_with_one_bootstrap_server(nodes, host):
    parallel = engine.changed(
        engine.make_config(engine.Setup(tp=2)).parallel_config, nnodes=nodes, master_addr="first-node"
    )
    assert ranks.module.get_mooncake_bootstrap_addr(SimpleNamespace(parallel_config=parallel))[0] == host
