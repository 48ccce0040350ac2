"""A vllm-ascend decode server that has freed its prefill weights."""

import itertools
import pickle
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from packaging.version import Version

pytest.importorskip("vllm_ascend")

from vllm.v1.serial_utils import run_method

from kv_patches.scheduler import local_prefill
from kv_patches.scheduler.ascend import decode_only
from kv_patches.scheduler.load_deadlock import GIVEN_UP
from kv_patches.verify.harness import engine, peer, schedulers
from kv_patches.verify.harness.decode_only import prepare_weights, without_prefill_weights
from kv_patches.verify.harness.engine import Setup, changed
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Simulation, prepare
from tests.ut.simulation import schedules

pytestmark = pytest.mark.patch("worker.ascend-decode-only")
RELEASE = Version(version("vllm-ascend")).release[:2]
DECODE = Setup(transfer=peer.transfer("kv_consumer"))


def loaded(name, length, max_tokens=3, arrives=0, **load):
    return job(name, length, max_tokens, Transfers(Load(length, **load)), arrives=arrives)


def failed(setup, *jobs, variant="vllm-ascend default"):
    """The jobs that end with an error. The others are answered rightly, and every block comes back."""
    simulation = prepare(schedulers.variants()[variant](setup), *jobs)
    simulation._breach_of_policy = lambda client: None
    with without_prefill_weights(simulation.scheduler):
        return simulation.run().errors


def test_no_route_leads_to_a_prefill(log):
    for variant in schedulers.variants():
        jobs = loaded("before", 9), job("plain", 9, 3, arrives=2), loaded("after", 9, arrives=2)
        assert failed(DECODE, *jobs, variant=variant) == {"plain"}, variant
    assert "'plain'" in log.text and "this decode server cannot prefill" in log.text

    for overlap, sync in itertools.product((False, True), repeat=2):
        broken = job("broken", 12, 3, Transfers(Load(11, sync=sync, fails_on=(0,), fails_from=4)))
        assert failed(changed(DECODE, async_scheduling=overlap), broken, loaded("b", 9)) == {"broken"}

    assert failed(changed(DECODE, pool=6), loaded("a", 11, 9), loaded("preempted", 11, 9)) == {"preempted"}

    before = GIVEN_UP.count
    deadlocked = failed(changed(DECODE, pool=4, draft_tokens=2), loaded("a", 8, 1), loaded("b", 8, 1))
    assert len(deadlocked) == GIVEN_UP.count - before


def test_no_seeded_schedule_leads_to_a_prefill():
    for seed, variant in zip(range(1, 30, 2), itertools.cycle(schedulers.variants().values())):
        scenario = schedules.scenario(seed, variant)
        if scenario.setup.transfer and not scenario.setup.pooling:
            simulation = Simulation(scenario)
            simulation._breach_of_policy = lambda client: None
            with without_prefill_weights(simulation.scheduler):
                simulation.run()


def test_what_stock_serves_is_served():
    for drafts in (0, 2):
        jobs = job("runs as a decode", 1 + drafts, 3), job("longer", 2 + drafts, 3)
        assert failed(changed(DECODE, draft_tokens=drafts), *jobs) == {"longer"}
    if RELEASE < (0, 31):  # Later ones do not cut the prompt of a request that is alone.
        assert not failed(changed(DECODE, long_prefill_threshold=1), job("each chunk runs as a decode", 9, 3))
    assert not failed(changed(DECODE, token_budget=2048), job("the weights are kept", 9, 3))


def test_a_hand_off_that_cannot_be_used_fails_its_request():
    from kv_patches.verify.harness.handoff.ascend import AscendScheduling

    prefill, decode = (AscendScheduling("MooncakeConnectorV1", r) for r in ("kv_producer", "kv_consumer"))
    malformed = prefill.hand_off([2] * 10) | {"remote_port": None}
    with without_prefill_weights(decode.scheduler):
        for index, params in enumerate([prefill.hand_off([1] * 10), {"do_remote_decode": True}, malformed]):
            sampling = {"extra_args": {"kv_transfer_params": params}}
            decode.add_request(f"{index}-12345678", [2] * 10, sampling=sampling)
            [output] = decode.end_step(decode.scheduler.schedule())
            assert str(output.finish_reason) == "error" and "cannot prefill" in output.stop_reason
    assert decode.is_idle


def test_the_engine_core_learns_the_limit_from_its_workers():
    from vllm_ascend.worker.worker import NPUWorker

    def collective_rpc(method, args):
        workers = object(), object.__new__(NPUWorker)  # The first lacks the package.
        reports = pickle.dumps([run_method(worker, pickle.dumps(method), args, {}) for worker in workers])
        assert b"kv_patches" not in reports + pickle.dumps(method)
        return pickle.loads(reports)

    def learnt(sparse):
        local_prefill.LIMITS.clear()
        in_worker, in_core = (engine.make_config(changed(DECODE, draft_tokens=2)) for _ in range(2))
        in_core.model_config = SimpleNamespace(use_mla=True)
        assert prepare_weights(in_worker, sparse).q_proj.weight is None
        core = SimpleNamespace(model_executor=SimpleNamespace(collective_rpc=collective_rpc))
        decode_only.ask_workers(lambda config: None, core, in_core)
        return local_prefill.LIMITS.get(id(in_core.kv_transfer_config))

    assert learnt(sparse=False) == (3, False)
    if RELEASE < (0, 35):  # There SFA has no MLAPO. Before 0.25 and from 0.28, its MLAPO can prefill.
        assert learnt(sparse=True) == ((1, True) if (0, 25) <= RELEASE < (0, 28) else None)
