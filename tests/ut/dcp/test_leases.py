"""Time and repeated legs, with real bytes through vllm-ascend's MooncakeConnectorV1."""

import random
import time
from unittest import mock

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.connectors.ascend_mooncake import leases
from kv_patches.verify.harness.dcp import servers
from kv_patches.verify.harness.dcp.deployment import deploy
from kv_patches.verify.harness.dcp.servers import AscendServer
from tests.ut.dcp.layouts import GQA, MLA, name, side

pytestmark = pytest.mark.patch("worker.ascend-leases")
TIMEOUT_S = 480
LAYOUTS = [(MLA, side(1), side(1)), (GQA, side(4), side(1)), (MLA, side(2, 2), side(2, 2))]


def pass_time(seconds):
    """For the connector alone, and only inside `deploy`."""
    before = servers.engine.time.time
    servers.engine.time.time = lambda: before() + seconds


def expire(deployment):
    pass_time(TIMEOUT_S + 1)
    for rank in deployment.prefill.ranks:
        rank.report()


def load(deployment, params):
    """The prefill server computes another prompt, and the decode server is given `params`."""
    return deployment.transfer(40, edit_params=lambda given: given.update(params))


def is_load_error(audit):
    """The audit also follows the other prompt, which nobody reads."""
    return audit.refused and not set(audit.problems) - {
        "a prefill rank is read after it has freed the request"
    }


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(map(name, layout)))
def test_seeded_legs_are_right_if_their_kv_is_held_and_fail_if_it_is_not(layout):
    draw, ended = random.Random(str(layout)), []
    with deploy(*layout) as deployment:
        for story in ["healthy", *draw.sample(["healthy", "late", "again"] * 3, 9)]:
            if story == "healthy":
                ended.append({})
                assert deployment.transfer(40, edit_params=ended[-1].update).faults == []
                continue
            if story == "late":
                ended.append(deployment.hand_off(40))
                expire(deployment)
            assert is_load_error(load(deployment, ended[-1] if story == "late" else draw.choice(ended)))


def test_kv_that_expires_during_the_read_is_not_used():
    with deploy(MLA, side(1), side(1)) as deployment:
        copy = deployment.transport.copy
        deployment.transport.copy = lambda *read: expire(deployment) or copy(*read)
        assert deployment.transfer(40).refused


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_rank_holds_kv_for_the_timeout_whatever_its_schedulers_clock_says(skew):
    with deploy(MLA, side(1), side(1)) as deployment:
        [rank] = deployment.prefill.ranks
        rank.worker.kv_send_thread.task_tracker.add_req_to_process("a")
        rank.worker.kv_send_thread.add_delayed_request("a", time.time() + skew)
        assert rank.report()[0] == set()
        pass_time(TIMEOUT_S + 1)
        assert rank.report()[0] == {"a"}


def restart(deployment):
    """Under the same engine id and on the same ports."""
    old = deployment.prefill
    config = old.ranks[0].worker.vllm_config.kv_transfer_config
    old.close()
    with mock.patch("vllm.config.kv_transfer.uuid", **{"uuid4.return_value": config.engine_id}):
        sizes, transport = config.kv_connector_extra_config, deployment.transport
        new = AscendServer("kv_producer", MLA, side(1), sizes, 24, transport, kv_port=old.kv_port)
    deployment.prefill = new
    # `deploy` closes the ranks of the server that it has made.
    old.ranks, deployment.transport.broken = new.ranks, lambda rank: rank not in new.ranks


def test_a_restarted_server_is_found_and_a_hand_off_of_the_old_one_fails(monkeypatch):
    monkeypatch.setattr(leases, "SILENCE_S", 0)
    with deploy(MLA, side(1), side(1)) as deployment:
        assert deployment.transfer(40).faults == []
        unread = deployment.hand_off(40)
        restart(deployment)
        assert deployment.transfer(40).faults == []
        assert is_load_error(load(deployment, unread))


def test_a_stock_prefill_rank_is_read_as_on_stock(monkeypatch):
    monkeypatch.setattr(leases, "_AnsweringSocket", lambda thread, socket: socket)
    with deploy(GQA, side(2), side(1)) as deployment:
        assert [deployment.transfer(40).faults for _ in range(2)] == [[], []]


def test_a_read_fails_if_the_prefill_rank_does_not_say_that_it_holds_the_kv(monkeypatch):
    monkeypatch.setattr(leases, "ANSWER_S", 0.05)
    monkeypatch.setattr(leases._AnsweringSocket, "_holds", lambda *_: time.sleep(0.5) or True)
    with deploy(MLA, side(1), side(1)) as deployment:
        assert is_load_error(deployment.transfer(40))
