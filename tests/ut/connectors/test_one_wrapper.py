"""On live servers, no method has more than one lasting wrapper of the package's."""

import contextlib
import gc
import importlib.util
from collections import Counter

import pytest

from kv_patches.runtime import wrapping
from kv_patches.runtime.wrapping import Wrapped, add_rule
from kv_patches.verify.harness.engine import Setup

ON_ASCEND = importlib.util.find_spec("vllm_ascend") is not None
of_vllm = pytest.mark.skipif(ON_ASCEND, reason="vllm-ascend replaces this connector")
of_ascend = pytest.mark.skipif(not ON_ASCEND, reason="vllm-ascend is not installed")


def wrappers_by_method():
    """For each wrapped method of each live object or class, the lasting wrappers that a call passes."""
    gc.collect()
    # A wrapper that a harness or one step has put on has no rules.
    lasting = [
        each
        for each in gc.get_objects()
        if type(each) is Wrapped and getattr(vars(each).get("_outer"), wrapping._RULES, [None])[0] is each
    ]
    own = Counter((id(each._target), each._name) for each in lasting)
    inherited = {(id(each._target), each._name) for each in lasting if each._before is None}
    counts = Counter()
    for each in lasting:
        kind = each._target if isinstance(each._target, type) else type(each._target)
        count = 0 if kind is each._target else own[id(each._target), each._name]
        for cls in kind.__mro__:
            count += own[id(cls), each._name]
            if each._name in vars(cls) and (id(cls), each._name) not in inherited:
                break
        counts[kind.__name__, each._name] = max(count, counts[kind.__name__, each._name])
    return counts


def nixl(**options):
    from kv_patches.verify.harness.handoff.nixl import RoutedNixl

    return RoutedNixl(Setup(pool=24, prefix_caching=True, async_scheduling=True), **options)


def mooncake(**options):
    from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake

    return RoutedMooncake(Setup(pool=24, prefix_caching=True, async_scheduling=True), **options)


def store(**options):
    from kv_patches.verify.harness.stores import cases

    if ON_ASCEND:
        from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation as Store
    else:
        from kv_patches.verify.harness.stores.mooncake import MooncakeStoreSimulation as Store
    return cases.prepare(Store, Setup(), cases.FIRST, **options)


def ascend_ranks():
    from kv_patches.dcp.layout import Layout
    from kv_patches.verify.harness.dcp.caches import Model
    from kv_patches.verify.harness.dcp.deployment import deploy

    return deploy(Model(), Layout(tp=2, dcp=2, block_size=8), Layout(tp=2, block_size=8))


def ascend_scheduler(name):
    from kv_patches.verify.harness.handoff.ascend import AscendScheduling

    return contextlib.nullcontext(AscendScheduling(name, "kv_consumer"))


@contextlib.contextmanager
def layerwise():
    from kv_patches.verify.harness.handoff import layerwise

    with layerwise.fleet() as fleet:
        yield fleet.start("kv_producer"), fleet.start("kv_consumer")


def server(name, build, wrapped, *marks):
    return pytest.param(build, wrapped, id=name, marks=marks)


has_store = pytest.mark.patch("worker.ascend-store-failures" if ON_ASCEND else "worker.store-failures")
has_hybrid = pytest.mark.patch("worker.ascend-hybrid-failures")


@pytest.mark.patch("worker.block-ownership")
@pytest.mark.parametrize(
    ("build", "wrapped"),
    [
        server("nixl", nixl, "_read_blocks_for_req", of_vllm),
        server("nixl under multi", lambda: nixl(beside=[]), "_read_blocks_for_req", of_vllm),
        server("mooncake", mooncake, "send_kv_to_decode", of_vllm),
        server("mooncake under multi", lambda: mooncake(beside=[]), "send_kv_to_decode", of_vllm),
        server("store", store, "build_connector_meta", has_store),
        server("store under multi", lambda: store(beside_peer=True), "build_connector_meta", has_store),
        server("ascend ranks", ascend_ranks, "start_load_kv", of_ascend),
        server("ascend", lambda: ascend_scheduler("MooncakeConnectorV1"), "request_finished", of_ascend),
        server("hybrid", lambda: ascend_scheduler("MooncakeHybridConnector"), "request_finished", has_hybrid),
        server("layerwise", layerwise, "start_load_kv", of_ascend),
    ],
)
def test_no_method_has_two_lasting_wrappers(build, wrapped):
    with build() as live:
        counts = wrappers_by_method()
        assert live and wrapped in {method for _, method in counts}
    assert {method: count for method, count in counts.items() if count > 1} == {}


def test_a_wrapper_on_an_object_and_one_on_its_class_count_as_two():
    class Toy:
        def step(self): ...

    toy = Toy()
    add_rule(Toy, "step", lambda inner, toy: inner(), (0, 0))
    for order in range(2):
        add_rule(toy, "step", lambda inner: inner(), (0, order))
    assert wrappers_by_method()["Toy", "step"] == 2
    del toy.step
