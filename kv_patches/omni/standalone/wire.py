"""What the API server, the scheduler and the worker of a standalone stage tell each other."""

from typing import Any

EDGES = "kv_patches_standalone"
"""In the extras of the stage's connector config: its `incoming` and `outgoing` connectors, or None."""

HANDLE = "kv_patches_handle"
"""In a request's `extra_args`: the `source_host`, `source_port` and `remote_request_id` of its input.

Under the name `kv_transfer_params`, vLLM would take it for a KV connector's.
"""

SENDS = "kv_patches_sends"
"""In a request's `extra_args`: its output is to be left in the outgoing connector."""

INPUT_LIMIT = "kv_patches_input_limit"
"""In a request's `extra_args`: the most tokens that its payload may become."""

DISCARD = "kv_patches_withdraw_payload"
"""The worker's method that drops the payload of a request whose handle nobody will get."""

# The `stop_reason` of a request that the scheduler fails.
NO_PAYLOAD = "the payload did not arrive"
PAYLOAD_TOO_LONG = "the payload is too long"


def edges_of(model_config: Any) -> dict[str, Any] | None:
    """None on an ordinary server, whatever its build keeps in a model config."""
    connector = getattr(model_config, "stage_connector_config", None)
    return (connector.get("extra") or {}).get(EDGES) if isinstance(connector, dict) else None


def extra_args(request: Any) -> dict[str, Any]:
    return (request.sampling_params and request.sampling_params.extra_args) or {}
