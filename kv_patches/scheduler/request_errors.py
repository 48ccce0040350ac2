"""Ends one request with an error that says why, for a rule that has no safe way to go on with it.

To the scheduler and the connector this is an abort between two steps. The client gets the finish reason
"error", as for a failed load, with the reason as its `stop_reason`.
"""

from kv_patches.engine.addresses import STATUS
from kv_patches.engine.protocols import OutputsByClient, Request, Scheduler
from kv_patches.runtime import logger, members

PREFIX = "kv-patches: "


class RequestErrors:
    SEAMS = (
        "finish_requests(request_ids, finished_status)",
        f"{STATUS}.FINISHED_ERROR",
        *members("vllm.v1.engine:EngineCoreOutput", "finish_reason", "stop_reason"),
    )

    def __init__(self, scheduler: Scheduler) -> None:
        self.pending: dict[Request, str] = {}
        self.undelivered: dict[Request, str] = {}
        self._scheduler = scheduler

    def fail(self, request: Request, why: str) -> None:
        """Ends the request with an error, once the current pass or output has been handled."""
        self.pending.setdefault(request, why)

    def end_pending(self) -> None:
        pending, self.pending = self.pending, {}
        for request, why in pending.items():
            if not request.is_finished():
                logger.error("kv-patches: failed request %r: %s", request.request_id, why)
                self._scheduler.finish_requests(request.request_id, type(request.status)["FINISHED_ERROR"])
                self.undelivered[request] = why

    def deliver(self, results: OutputsByClient) -> OutputsByClient:
        from vllm.v1 import engine  # Looked up late, since importing vllm-omni rebinds its classes.

        by_client = dict(results)
        for request, why in self.undelivered.items():
            error = engine.EngineCoreOutput(
                request.request_id, [], finish_reason=engine.FinishReason.ERROR, stop_reason=PREFIX + why
            )
            outputs = by_client.setdefault(request.client_index, engine.EngineCoreOutputs()).outputs
            # vllm-omni reports each request that ends without an output as aborted.
            abort = request.request_id, engine.FinishReason.ABORT
            outputs[:] = [
                *(each for each in outputs if (each.request_id, each.finish_reason) != abort),
                error,
            ]
        self.undelivered.clear()
        return by_client
