"""Reports NIXL's failed loads as failures, once, after their last read.

Symptom: after a failed read, a hybrid model answers with wrong tokens. A request that reads from
two prefill ranks kills the engine.

Cause: the worker marks no blocks as failed on a model with sliding windows or state-space layers.
It calls a load finished at its first failed read, while another still writes to the blocks, and
again when that one ends.

Rule: a failed load reports all its blocks. It finishes once, when none of its reads is left. A load
of no blocks never finishes, so it is not kept.
"""

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import Handles, NixlStep, NixlWorker
from kv_patches.runtime import VLLM, Cure, Inner, Patch, Side, logger
from kv_patches.transfer import load_failures


class FailingLoads:
    def __init__(self, worker: NixlWorker) -> None:
        self._worker = worker
        self._failing: Handles = {}
        """The loads that have failed but not finished, with the handles that are not yet released."""

    def on_failure(self, inner: Inner[None], req_id: str, handle: object) -> None:
        self._report(req_id)
        # A handshake fails on another thread, and has no handle. The worker's own queue brings it over.
        if handle is None:
            inner(req_id, handle)
            return
        unreleased = self._failing.setdefault(req_id, [])
        try:
            inner(req_id, handle)
        except Exception as error:
            logger.warning("kv-patches: NIXL has not released a failed read of %r: %r", req_id, error)
            unreleased.append(handle)

    def hold_back(self, inner: Inner[set[str]], transfers: Handles) -> set[str]:
        done = inner(transfers)
        # The push connector polls its sends with the same method.
        if transfers is not self._worker._recving_transfers:
            return done
        for request_id in releases.failed_requests(self._worker):
            self._report(request_id)
            self._failing.setdefault(request_id, [])
        return done - self._failing.keys() if self._failing else done

    def finish(self, inner: Inner[tuple[set[str], set[str]]]) -> tuple[set[str], set[str]]:
        sent, received = inner()
        for request_id, unreleased in list(self._failing.items()):
            unreleased[:] = [handle for handle in unreleased if not self._release(handle)]
            if unreleased or request_id in self._worker._recving_transfers:
                continue
            del self._failing[request_id]
            load = self._worker._recving_metadata.pop(request_id, None)
            if load is not None and any(load.local_block_ids):
                received.add(request_id)
        return sent, received

    def keep_no_empty_loads(self, inner: Inner[None], metadata: NixlStep) -> None:
        inner(metadata)
        for request_id, load in metadata.reqs_to_recv.items():
            if not load.local_block_ids:
                self._worker._recving_metadata.pop(request_id, None)

    def _report(self, request_id: str) -> None:
        if load := self._worker._recving_metadata.get(request_id):
            load_failures.report(self._worker, request_id, load.local_block_ids)

    def _release(self, handle: object) -> bool:
        """Whether the handle could be released. NIXL refuses that for a read that it cannot stop."""
        try:
            self._worker.nixl_wrapper.release_xfer_handle(handle)
        except Exception:
            return False
        return True


PATCH = Patch(
    name="worker.nixl-failures",
    symptom="With NIXL, a failed load yields wrong tokens on a hybrid model, or kills the engine",
    upstream=(
        "https://github.com/vllm-project/vllm/issues/54518",
        Cure("https://github.com/vllm-project/vllm/pull/56104"),
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.30"),
    not_needed={"the NIXL worker reports failures by request": releases.REPORTS_BY_REQUEST},
    needs=load_failures.NEEDS,
    connector="NixlConnector",
    messages=("not found in recving_metadata list", "NIXL transfer failure"),
    cause="A read from the prefill server failed, and the worker reports that too early, twice or not at all",
    side=Side.DECODE,
)
