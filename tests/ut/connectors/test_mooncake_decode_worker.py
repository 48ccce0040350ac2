"""What a Mooncake decode worker has on stock, and keeps with the patches: its capacity and its metrics."""

import contextlib
import resource

import pytest

pytest.importorskip("vllm.utils.hashing")

import zmq

from kv_patches.connectors.mooncake.failures import SOCKETS_PER_PULL
from kv_patches.verify.harness.reports.decoder import Ending
from tests.ut.connectors import mooncake_sockets as mooncake
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.mooncake-failures")


def test_a_worker_has_sockets_for_as_many_pulls_as_on_stock():
    with zmq.Context() as stock:
        needed = stock.get(zmq.MAX_SOCKETS) * SOCKETS_PER_PULL
    [rank] = mooncake.DecodeServer().ranks
    with contextlib.ExitStack() as stack:
        # Each socket takes a file descriptor. A server raises this limit too.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + needed, hard), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        context = zmq.Context.shadow(rank.connector_worker.async_zmq_ctx.underlying)
        assert not any(stack.enter_context(context.socket(zmq.DEALER)).closed for _ in range(needed))


@pytest.mark.skipif(before("0.30"), reason="the connector has no method for a failed pull")
@pytest.mark.parametrize(
    "answer",
    [{"err_reqs": ["a"], "err_msg": "no"}, {"status": "ERROR", "err_msg": "no"}],
    ids=["names the request", "refuses the batch"],
)
def test_a_failed_pull_is_counted_once_in_the_connectors_own_metrics(answer):
    decode, prefill = mooncake.DecodeServer(), mooncake.Prefill()
    [worker], [rank] = prefill.workers, decode.ranks
    try:
        decode.add("a", prefill)
        assert decode.run(until=worker.has_message)
        worker.await_pull()
        worker.answer(**answer)
        assert decode.run(until=lambda: decode.is_idle)
    finally:
        prefill.die()
    assert decode.endings == {"a": Ending.ERROR}
    assert sum(rank.connector_worker.xfer_stats.data["num_failed_recvs"]) == 1
