"""What /metrics and the log say of the transfers of a real scheduler."""

import time

import pytest

pytest.importorskip("vllm.v1.core.sched.async_scheduler")
pytest.importorskip("vllm.utils.hashing")

from prometheus_client import REGISTRY
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import KVConnectorOutput

from kv_patches.runtime.gauges import KINDS, Held, show_held
from kv_patches.runtime.peers import PEERS, PeerTable, loads_in_server
from kv_patches.scheduler.held_transfers import OVERDUE_SECONDS, HeldTransfers
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks

pytestmark = pytest.mark.patch("worker.block-ownership")

POOL = 20


@pytest.fixture
def engine():
    for kind in KINDS:
        show_held(kind, Held())
    return Driver(Setup(pool=POOL, async_scheduling=False, transfer=peer.transfer("kv_both")))


@pytest.fixture
def wait(monkeypatch):
    now = [float(int(time.monotonic()))]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda seconds: now.insert(0, now[0] + seconds)


def shown(kind):
    names = ("held_requests", "held_blocks", "oldest_hold_seconds")
    return tuple(REGISTRY.get_sample_value(f"kv_patches_{name}", {"kind": kind}) for name in names)


def load(engine, name, length, **params):
    request = engine.add_request(name, [length] * length, 1, peer.Transfers(peer.Load(length - 1)))
    request.kv_transfer_params = params
    engine.run_steps()


def test_loads_show_until_they_end_even_if_their_client_has_left(engine, wait):
    load(engine, "old", 8)
    first = POOL - free_blocks(engine.scheduler)
    wait(5)
    load(engine, "new", 12)
    both = POOL - free_blocks(engine.scheduler)
    engine.abort("old")
    engine.run_steps()
    wait(2)
    assert (shown("load"), shown("save")) == ((2, both, 7), (0, 0, 0))
    engine.run_steps(finished_recving={"old"})
    assert shown("load") == (1, both - first, 2)
    engine.run_steps(finished_recving={"new"})
    assert shown("load") == (0, 0, 0)


def test_an_unread_hand_off_shows_as_a_save(engine, wait):
    engine.add_request("a", [1] * 8, 1, peer.HAND_OFF)
    engine.run_steps()
    wait(3)
    assert shown("save") == (1, POOL - free_blocks(engine.scheduler), 3)
    engine.run_steps(finished_sending={"a"})
    assert shown("save") == (0, 0, 0)


def test_an_overdue_transfer_is_logged_once_with_its_peer_and_the_silent_ranks(engine, wait, log):
    engine.scheduler.vllm_config.parallel_config.world_size = 3
    load(engine, "a\nb", 8, remote_host="prefill\nERROR", remote_port=5600)
    step = engine.scheduler.schedule()
    reports = [KVConnectorOutput(finished_recving=names) for names in (None, {"a\nb"}, None)]
    outputs = [engine.runner_output(step, kv_connector_output=report) for report in reports]
    engine.end_step(step, KVOutputAggregator(3).aggregate(outputs).kv_connector_output)
    wait(OVERDUE_SECONDS - 1)
    engine.run_steps()
    assert not log.messages
    for _ in range(3):
        wait(2)
        engine.run_steps()
    [line] = log.messages
    assert r"load of request 'a\nb' is overdue" in line
    assert line.endswith(r"'prefill\nERROR', remote_port=5600. Ranks that have not reported: 0, 2.")
    engine.scheduler.vllm_config.parallel_config.world_size = 1


@pytest.fixture(autouse=True)
def room_for_peers():
    """Other tests' servers fill the process's table."""
    vars(PEERS).update(vars(PeerTable()))


def by_peer(address):
    return {outcome: count for (_, peer, outcome), count in loads_in_server() if peer == address and count}


def test_a_slow_load_and_its_end_are_counted_for_its_own_peer(engine, wait):
    def ends():
        return REGISTRY.get_sample_value("kv_patches_overdue_ends_total", {"kind": "load"})

    before = ends()
    load(engine, "slow", 8, remote_host="slow-peer", remote_port=1)
    load(engine, "quick", 9, remote_bootstrap_addr="http://quick-peer:2")
    engine.run_steps(finished_recving={"quick"})
    wait(OVERDUE_SECONDS + 1)
    engine.run_steps()
    assert (by_peer("slow-peer:1"), ends()) == ({"slow": 1}, before)
    engine.run_steps(finished_recving={"slow"})
    assert (by_peer("slow-peer:1"), ends()) == ({"slow": 1, "arrived": 1}, before + 1)
    assert by_peer("http://quick-peer:2") == {"arrived": 1}


@pytest.mark.patch("worker.failed-loads")
@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_failed_load_does_not_count_as_arrived(engine, policy):
    engine.scheduler.recompute_kv_load_failures = policy == "recompute"
    load(engine, "a", 8, remote_host=f"{policy}-peer", remote_port=1)
    [blocks] = engine.scheduler.kv_cache_manager.get_block_ids("a")
    engine.run_steps(finished_recving={"a"}, invalid_block_ids=set(blocks))
    assert by_peer(f"{policy}-peer:1") == {"failed": 1}


def test_a_step_without_transfers_looks_at_no_request(engine, wait, mocker):
    look = mocker.spy(HeldTransfers, "_look")
    engine.add_request("a", [1] * 4, 8)
    for _ in range(4):
        wait(2)
        engine.run_steps()
    assert look.call_count == 0
    load(engine, "b", 8)
    engine.run_steps(3)
    assert look.call_count == 1
