"""Has the V2 model runner call a connector's `handle_preemptions` before the step writes to any block.

The V1 runner does. Before vLLM 0.36, V2 first zeroes and copies into its new blocks, which a connector's save
may still be reading.
"""

from contextlib import ExitStack
from typing import Any

from kv_patches.engine.addresses import CONNECTOR, OUTPUT
from kv_patches.runtime import Inner, state_of, wrap

SEAMS = (
    "kv_connector",
    "vllm.v1.worker.gpu.kv_connector:ActiveKVConnector.kv_connector",
    f"{OUTPUT}:SchedulerOutput.kv_connector_metadata",
    f"{CONNECTOR}.handle_preemptions(kv_connector_metadata)",
)


def _until_the_runners_call(runner: object) -> ExitStack:
    return ExitStack()


def update_requests(update: Inner[None], runner: Any, scheduler_output: Any) -> None:
    metadata = scheduler_output.kv_connector_metadata
    # The runner's own adapter has no connector inside where the worker has none.
    if metadata is not None and (connector := vars(runner.kv_connector).get("kv_connector")) is not None:
        skipping = state_of(runner, _until_the_runners_call)

        def skip_once(handle: Inner[None], kv_connector_metadata: object) -> None:
            skipping.close()
            if kv_connector_metadata is not metadata:
                handle(kv_connector_metadata)

        skipping.close()
        connector.handle_preemptions(metadata)
        skipping.enter_context(wrap(connector, "handle_preemptions", skip_once))
    update(scheduler_output)
