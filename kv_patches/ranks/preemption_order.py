"""Has the V2 model runner call a connector's `handle_preemptions` before the step writes to any block.

The V1 runner does. V2 first zeroes and copies into its new blocks, which a connector's save may still be
reading. It is a hook for the patches that count on that call, and lands once however many have it.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from kv_patches.runtime import Hook, members, mentions, own_class, state_of, wrap

_METHOD = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1.handle_preemptions"
TAKES_METADATA = ~mentions(_METHOD, "preempted_req_ids")
"""On 0.18 it takes the preempted requests, and is called only if there are some."""


class _HandlesPreemptions(Protocol):
    def handle_preemptions(self, kv_connector_metadata: object) -> None: ...


class _RunnerWithConnector(Protocol):
    kv_connector: object


class _StepWithMetadata(Protocol):
    kv_connector_metadata: object


class _EarlyCall:
    def __init__(self, connector: _HandlesPreemptions) -> None:
        self.handled: object = None
        wrap(connector, "handle_preemptions", self._once)

    def _once(self, handle: Callable[[object], None], kv_connector_metadata: object) -> None:
        handled, self.handled = self.handled, None
        if kv_connector_metadata is not handled:
            handle(kv_connector_metadata)


def _update_requests(
    update: Callable[[_StepWithMetadata], None],
    runner: _RunnerWithConnector,
    scheduler_output: _StepWithMetadata,
) -> None:
    metadata = scheduler_output.kv_connector_metadata
    # The runner's own adapter has no connector inside where the worker has none.
    if metadata is not None and (connector := vars(runner.kv_connector).get("kv_connector")) is not None:
        early = state_of(connector, _EarlyCall)
        connector.handle_preemptions(metadata)
        early.handled = metadata
    update(scheduler_output)


@functools.cache
def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "GPUModelRunner"), "update_requests", _update_requests)


HOOK = Hook(
    "vllm.v1.worker.gpu.model_runner",
    _apply,
    (
        *members("GPUModelRunner", "update_requests(scheduler_output)", "kv_connector"),
        "vllm.v1.worker.gpu.kv_connector:ActiveKVConnector.kv_connector",
        "vllm.v1.core.sched.output:SchedulerOutput.kv_connector_metadata",
        f"{_METHOD}(kv_connector_metadata)",
    ),
    when=TAKES_METADATA,
)
