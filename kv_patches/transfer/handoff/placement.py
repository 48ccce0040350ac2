"""Sends the requests that share a hand-off to one data-parallel engine.

On a decode server only one of them reads it, and the others get a copy. On a prefill server only the last
hands off, and its lease would run out while another waits in a busier engine.
"""

from collections.abc import Mapping
from typing import Any

from kv_patches.runtime import Inner, state_of
from kv_patches.transfer.handoff import api_server, check
from kv_patches.transfer.handoff.protocols import CoreRequest

REMEMBERED = 1 << 10
"""How many bodies may be half sent. The rest of one whose client has left never comes."""
CHECKED: set[str] = set()
"""The names, in the engine's config, of the connectors that have the check."""


def _is_checked(name: object, extra: Mapping[str, Any]) -> bool:
    children = extra.get("connectors", ())
    return name in CHECKED or any(
        _is_checked(each.get("kv_connector"), each.get("kv_connector_extra_config", {})) for each in children
    )


def _placed(client: Any) -> dict[str, tuple[bytes, int]]:
    """For `state_of`: each hand-off's engine, and how many of its requests are still to come."""
    return {}


def place(inner: Inner[bytes], client: Any, request: CoreRequest) -> bytes:
    params, transfer = api_server.params_of(request.sampling_params), client.vllm_config.kv_transfer_config
    if not (check.is_hand_off(params) and check.readers(params) > 1):
        return inner(request)
    if transfer is None or not _is_checked(transfer.kv_connector, transfer.kv_connector_extra_config):
        return inner(request)
    name = str(params.get("transfer_id") or params.get("remote_request_id") or request.external_req_id)
    placed = state_of(client, _placed)
    engine, to_come = placed.pop(name, (b"", check.readers(params)))
    if request.data_parallel_rank is None and engine in client.core_engines:
        request.data_parallel_rank = client.core_engines.index(engine)
    engine = inner(request)
    if to_come > 1:
        placed[name] = engine, to_come - 1
    if len(placed) > REMEMBERED:
        del placed[next(iter(placed))]
    return engine
