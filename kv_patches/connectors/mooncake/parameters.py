"""Keeps Mooncake from acting on `kv_transfer_params` that name no transfer which this server can make.

Symptom: a request with incomplete parameters hangs on the decode server, and its blocks are never
freed. One that is meant for the other server, or has a parameter that is not text, kills the engine.

Cause: the connector promises the load before it looks at the parameters. It then logs that the
request "will not utilize KVTransfer", and no rank ever reports the load. It asserts its role.

Rule: the connector sees `do_remote_prefill` or `do_remote_decode` only if it can do what that asks.
Otherwise the request is computed here like any other, with a warning.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeVar

from kv_patches.connectors.mooncake.failures import MODULE
from kv_patches.runtime import VLLM, Hook, Intervention, Patch, defines, logger, members, own_class, wrap

SCHEDULER = "MooncakeConnectorScheduler"
# A bare port number harms no other request, so it is left to fail as a pull.
PULL_NEEDS: dict[str, Any] = {"transfer_id": str, "remote_engine_id": str, "remote_bootstrap_addr": str | int}
UNUSABLE = Intervention(
    "unusable_pulls", "Requests computed locally because their parameters named no transfer"
)

Answer = TypeVar("Answer")


class Role(Protocol):
    is_kv_producer: bool
    is_kv_consumer: bool


class ClientRequest(Protocol):
    request_id: str
    kv_transfer_params: dict[str, Any] | None


def objections(role: Role, parameters: dict[str, Any]) -> dict[str, str]:
    """Each flag that is set and cannot be honoured, with the reason."""
    found, transfer_id = {}, parameters.get("transfer_id")
    if parameters.get("do_remote_prefill"):
        if role.is_kv_producer:
            found["do_remote_prefill"] = "this server is a kv_producer"
        elif unfit := [
            name for name, kind in PULL_NEEDS.items() if not isinstance(parameters.get(name), kind)
        ]:
            found["do_remote_prefill"] = f"it needs text for {', '.join(unfit)}"
        elif not transfer_id:
            found["do_remote_prefill"] = "its transfer_id is empty"
    if parameters.get("do_remote_decode"):
        if role.is_kv_consumer:
            found["do_remote_decode"] = "this server is a kv_consumer"
        elif transfer_id and not isinstance(transfer_id, str):
            found["do_remote_decode"] = "it needs text for transfer_id"
    return found


def _hide_unusable(inner: Callable[[ClientRequest], Answer], role: Role, request: ClientRequest) -> Answer:
    """From this connector alone: under `MultiConnector`, the parameters may be a sibling's."""
    parameters = request.kv_transfer_params
    if parameters is None:
        return inner(request)
    # In place, since the connector keeps notes of its own among them.
    hidden = {flag: parameters.pop(flag) for flag in objections(role, parameters)}
    try:
        return inner(request)
    finally:
        parameters.update(hidden)


def _warn_on_admission(inner: Callable[[ClientRequest], None], role: Role, request: ClientRequest) -> None:
    parameters = request.kv_transfer_params
    if parameters and (found := objections(role, parameters)):
        for flag, reason in found.items():
            logger.warning(
                "kv-patches: Mooncake ignores %s of request %r: %s", flag, request.request_id, reason
            )
        UNUSABLE.record("request %r", request.request_id)
    _hide_unusable(inner, role, request)


def _drop_other_types(inner: Callable[[], None], request: ClientRequest) -> None:
    """`vllm_xargs` can put text or a number there, which the scheduler of 0.35 reads too."""
    inner()
    if not isinstance(request.kv_transfer_params, dict):
        request.kv_transfer_params = None


def _apply(module: ModuleType) -> None:
    from vllm.v1 import request

    wrap(own_class(request, "Request"), "__init__", _drop_other_types)
    scheduler = own_class(module, SCHEDULER)
    wrap(scheduler, "get_num_new_matched_tokens", _hide_unusable)
    wrap(scheduler, "update_state_after_alloc", _warn_on_admission)
    wrap(scheduler, "request_finished", _hide_unusable)


def _apply_to_new_requests(module: ModuleType) -> None:
    wrap(own_class(module, SCHEDULER), "on_new_request", _hide_unusable)


PATCH = Patch(
    name="worker.mooncake-parameters",
    symptom="With Mooncake, a request with unusable kv_transfer_params hangs, or kills the engine",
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
                *members(
                    SCHEDULER,
                    "get_num_new_matched_tokens(request, ...)",
                    "update_state_after_alloc(request, ...)",
                    "request_finished(request, ...)",
                    "is_kv_producer",
                    "is_kv_consumer",
                ),
                *members("vllm.v1.request:Request", "__init__(...)", "kv_transfer_params"),
            ),
        ),
        Hook(
            MODULE,
            _apply_to_new_requests,
            seams=(f"{SCHEDULER}.on_new_request(request)",),
            when=defines(f"{MODULE}:{SCHEDULER}.on_new_request"),
        ),
    ),
    connector="MooncakeConnector",
    messages=(
        "Got invalid KVTransferParams: ",
        "assert not self.is_kv_consumer",
        "assert not self.is_kv_producer",
    ),
    cause="The request's kv_transfer_params were incomplete, or meant for the other server",
)
