"""Reports the failed loads of vllm-ascend's `MooncakeHybridConnector`.

Symptom: after "Failed to transfer KV cache" in the log, the request is answered with wrong tokens.

Cause: the receiving thread logs the error and marks the load as finished, and the connector has no
report of failures. A load that fails at once can also end before the worker has noted its start,
and is then never reported at all.

Rule: a failed read is recorded before its load is marked as finished, and after the load's start.
"""

import threading

from kv_patches.connectors.ascend_mooncake.protocols import ConnectorWorker, QueuedTask
from kv_patches.connectors.ascend_mooncake.releases import HYBRID as MODULE
from kv_patches.runtime import ASCEND, Inner, Patch, Side, defines, mentions, release, state_of
from kv_patches.transfer import load_failures


class _Receiver:
    """Links a receiving thread to its worker."""

    def __init__(self, thread: object) -> None:
        self.worker: ConnectorWorker | None = None
        self.starting_loads = threading.Lock()


def start_loads(inner: Inner[None], worker: ConnectorWorker) -> None:
    if worker.kv_recv_thread is None:
        return inner()
    receiver = state_of(worker.kv_recv_thread, _Receiver)
    with receiver.starting_loads:
        receiver.worker = worker
        return inner()


def read(inner: Inner[None], thread: object, req_meta: QueuedTask) -> None:
    try:
        # A load of nothing only releases the prefill rank, and stock's read raises at it.
        if req_meta["local_block_ids"]:
            inner(req_meta)
    except Exception:
        receiver = state_of(thread, _Receiver)
        with receiver.starting_loads:
            load_failures.report(receiver.worker, req_meta["request_id"], req_meta["local_block_ids"])
        raise


PATCH = Patch(
    name="worker.ascend-hybrid-failures",
    symptom="With vllm-ascend's MooncakeHybridConnector, a failed load yields wrong tokens",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/7401",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.23"),
    not_needed={
        "this build has no hybrid connector": ~defines(MODULE) & release(ASCEND, "<0.20"),
        "the connector reports failed loads": mentions(MODULE, "failed_recving")
        | mentions(MODULE, "invalid_block_ids"),
    },
    needs=load_failures.NEEDS,
    connector="MooncakeHybridConnector",
    messages=(
        "Failed to transfer KV cache for request",
        "MooncakeConnector finish req not in reqs to process",
    ),
    cause="A read from the prefill server failed or ended early, and the connector reports no failures",
    side=Side.DECODE,
)
