"""Keeps a scheduler alive when it is told of a failed async load on a model with several cache groups.

Up to 0.29, the scheduler raises `ValueError` at any report of failed blocks on such a model. Each
patch that makes a connector report failures brings this hook along, so that it is safe on its own.
The request loses its whole load, and `kv_load_failure_policy` decides the rest.
"""

import functools
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.runtime import Hook, defines, own_class, with_arguments

FAILURES_BY_REQUEST = defines("vllm.v1.outputs:KVConnectorOutput.failed_recving")


@with_arguments
def _drop_whole_loads(
    wrapped: Any, scheduler: Any, requests: Any, invalid_block_ids: Any, *args: Any, **kwargs: Any
) -> Any:
    requests = list(requests)
    tables = [scheduler.kv_cache_manager.get_block_ids(request.request_id) for request in requests]
    if all(len(groups) == 1 for groups in tables):
        return wrapped(requests, invalid_block_ids, *args, **kwargs)
    failed = [
        request
        for request, groups in zip(requests, tables, strict=True)
        if not all(map(invalid_block_ids.isdisjoint, groups))
    ]
    # The connectors patched here load asynchronously. A running request's failure is another's.
    if any(request.status.name != "WAITING_FOR_REMOTE_KVS" for request in failed):
        return wrapped(requests, invalid_block_ids, *args, **kwargs)
    lost_tokens = sum(request.num_computed_tokens for request in failed)
    for request in failed:
        request.num_computed_tokens = 0
    return {request.request_id for request in failed}, lost_tokens, set()


@functools.cache
def _apply_once(module: ModuleType) -> None:
    scheduler = own_class(module, "Scheduler")
    wrapt.wrap_function_wrapper(scheduler, "_update_requests_with_invalid_blocks", _drop_whole_loads)


HOOK = Hook(
    "vllm.v1.core.sched.scheduler",
    _apply_once,
    seams=(
        "Scheduler._update_requests_with_invalid_blocks(requests, invalid_block_ids, ...)",
        "vllm.v1.core.kv_cache_manager:KVCacheManager.get_block_ids(request_id)",
        "vllm.v1.request:RequestStatus.WAITING_FOR_REMOTE_KVS",
    ),
    when=~FAILURES_BY_REQUEST,
)
