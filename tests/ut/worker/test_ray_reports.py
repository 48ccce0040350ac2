import itertools

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

from kv_patches.verify.harness.reports import stages
from kv_patches.verify.harness.reports.ray_graph import Graph
from tests.ut import builds

pytestmark = pytest.mark.patch("worker.ray-reports")


@pytest.mark.parametrize(("pp", "tp"), [(1, 2), (2, 1), (3, 2)])
def test_a_load_finishes_with_the_last_rank_of_any_stage(pp, tp):
    graph, aggregator, pristine = Graph(pp, tp), KVOutputAggregator(pp * tp), dict(vars(EMPTY))
    for rank, tokens in zip(reversed(range(pp * tp)), itertools.cycle((1, 0))):
        graph.runners[rank].news = stages.report(finished_recving={"a"}, invalid_block_ids={rank})
        merged = aggregator.aggregate(graph.execute(tokens))
        assert merged.req_ids == ["sampled"] * tokens
        assert merged.kv_connector_output.invalid_block_ids == {rank}
        assert merged.kv_connector_output.finished_recving == ({"a"} if rank == 0 else None)
    assert vars(EMPTY) == pristine


def test_an_early_stage_that_reports_twice_counts_once():
    graph, aggregator = Graph(pp=3, tp=1), KVOutputAggregator(3)
    for rank, finished in ((0, None), (0, None), (2, None), (1, {"a"})):
        graph.runners[rank].news = stages.report(finished_sending={"a"})
        assert aggregator.aggregate(graph.execute()).kv_connector_output.finished_sending == finished


def test_without_a_connector_the_graph_carries_nothing_more():
    [result] = Graph(pp=2, tp=1, connector=False).execute()
    # vllm-ascend adds that field to every output that is made after its import.
    assert vars(result).keys() <= {*vars(EMPTY), "spec_token_ids"}


ACTOR = """
import importlib.abc, pickle, sys

class NoPackage(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *_):
        assert not name.startswith("kv_patches"), f"the pickle names {name}"

sys.meta_path.insert(0, absent := NoPackage())
with open(sys.argv[1], "rb") as file:
    actor_class, message = pickle.load(file)
sys.meta_path.remove(absent)

from types import SimpleNamespace
from kv_patches.verify.harness.reports import stages

def earlier_reports():
    actor, runner = object.__new__(actor_class), stages.V1Runner(last=False)
    actor.worker = SimpleNamespace(model_runner=runner, vllm_config=SimpleNamespace(kv_transfer_config=1))
    actor.compiled_dag_cuda_device_set = True
    with stages.on_stage(actor_class, last=False):
        step, _, _ = actor.execute_model_ray(message)
    return len(step.kv_patches_earlier_reports)

assert earlier_reports() == 1
import os, kv_patches
os.environ["KV_PATCHES"] = "worker.ray-reports"
kv_patches.register()
assert earlier_reports() == 2
"""


@pytest.mark.slow
def test_an_actor_runs_a_stage_without_the_package_and_reports_once_it_has_loaded_it(tmp_path):
    ray = pytest.importorskip("ray")
    first, _ = Graph(pp=2, tp=1).actors
    with stages.on_stage(type(first), last=False):
        message = first.execute_model_ray((stages.step(), None))
    actor_class = ray.remote(type(first)).__ray_metadata__.modified_class
    (tmp_path / "actor").write_bytes(ray.cloudpickle.dumps((actor_class, message)))
    done = builds.python("-c", ACTOR, tmp_path / "actor")
    assert done.returncode == 0, done.stderr
