"""Keeps a request from waiting for a Mooncake pull that cannot start.

Symptom: a request with incomplete `kv_transfer_params` hangs on the decode server, and its blocks
are never freed. If it is aborted in the queue, or a parameter is not text, the engine can die.

Cause: the connector promises the load before it looks at the parameters. It then logs that the
request "will not utilize KVTransfer", and no rank ever reports the load.

Rule: a request whose parameters do not name a pull is computed here, with a warning.
"""

from types import ModuleType
from typing import Any

import wrapt

from kv_patches.connectors.mooncake.failures import MODULE
from kv_patches.runtime import VLLM, Hook, Intervention, Patch, logger, own_class, with_arguments

# A bare port number harms no other request, so it is left to fail as a pull.
NEEDED: dict[str, Any] = {"transfer_id": str, "remote_engine_id": str, "remote_bootstrap_addr": str | int}
UNUSABLE = Intervention("unusable_pulls", "Requests computed locally because their parameters named no pull")


def _unusable(request: Any) -> list[str]:
    parameters = request.kv_transfer_params
    if not (parameters and parameters.get("do_remote_prefill")):
        return []
    return [name for name, kind in NEEDED.items() if not isinstance(parameters.get(name), kind)]


def _hide_unusable_pull(wrapped: Any, connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """From this connector alone: under `MultiConnector`, the parameters may be a sibling's."""
    if not _unusable(request):
        return wrapped(request, *args, **kwargs)
    parameters = request.kv_transfer_params
    request.kv_transfer_params = {**parameters, "do_remote_prefill": False}
    try:
        return wrapped(request, *args, **kwargs)
    finally:
        request.kv_transfer_params = parameters


def _warn_on_admission(wrapped: Any, connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if unusable := _unusable(request):
        detail = "Mooncake does not pull request %r: its kv_transfer_params need text for %s"
        logger.warning(f"kv-patches: {detail}", request.request_id, ", ".join(unusable))
        UNUSABLE.record("request %r", request.request_id)
    return _hide_unusable_pull(wrapped, connector, request, *args, **kwargs)


def _apply(module: ModuleType) -> None:
    connector = own_class(module, "MooncakeConnector")
    wrapt.wrap_function_wrapper(connector, "update_state_after_alloc", with_arguments(_warn_on_admission))
    # 0.18 lacks the last.
    for name in ("get_num_new_matched_tokens", "request_finished", "request_finished_all_groups"):
        if hasattr(connector, name):
            wrapt.wrap_function_wrapper(connector, name, with_arguments(_hide_unusable_pull))


PATCH = Patch(
    name="worker.mooncake-parameters",
    symptom="With Mooncake, a request with incomplete kv_transfer_params hangs and keeps its blocks",
    upstream=("https://github.com/vllm-project/vllm/issues/50719",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        Hook(
            MODULE,
            _apply,
            seams=(
                "MooncakeConnector.get_num_new_matched_tokens(request, ...)",
                "MooncakeConnector.update_state_after_alloc(request, ...)",
                "MooncakeConnector.request_finished(request, ...)",
                "vllm.v1.request:Request.kv_transfer_params",
            ),
        ),
    ),
    messages=("Got invalid KVTransferParams",),
)
