"""What the API server, the scheduler and the worker of a standalone stage tell each other."""

from typing import Any

from kv_patches.omni.standalone.engine_types import StageModelConfig, StageRequest

EDGES = "kv_patches_standalone"
"""In the extras of the stage's connector config: its `incoming` and `outgoing` connectors, or None."""

HANDLE = "kv_patches_handle"
"""In a request's `extra_args`: the `source_host`, `source_port` and `remote_request_id` of its input,
and the handle's `signature` and `digest` if it brings anything for the model.

Under the name `kv_transfer_params`, vLLM would take it for a KV connector's.
"""

SENDS = "kv_patches_sends"
"""In a request's `extra_args`: its output is to be left in the outgoing connector."""

SIGNING_KEY = "kv_patches_signing_key"
"""In a request's `extra_args`: the server's key, from which the secret of each payload is made."""

MODEL_FAILED = "kv_patches_model_failed"
"""In a request's multimodal output: the vocoder raised on its batch."""

INPUT_LIMIT = "kv_patches_input_limit"
"""In a request's `extra_args`: the most tokens that its payload may become."""

DISCARD = "kv_patches_withdraw_payload"
"""The worker's method that drops the payload of a request whose handle nobody will get."""

# The `stop_reason` of a request that the scheduler fails.
NO_PAYLOAD = "the payload did not arrive"
PAYLOAD_TOO_LONG = "the payload is too long"
HANDLE_ALTERED = "the handle was altered"
"""The key in a request's metadata by which the worker reports a handle that fails its signature."""


def edges_of(model_config: StageModelConfig) -> dict[str, Any] | None:
    """The stage's `EDGES`. None on an ordinary server, whatever its build keeps in a model config."""
    connector = getattr(model_config, "stage_connector_config", None)
    return (connector.get("extra") or {}).get(EDGES) if isinstance(connector, dict) else None


def extra_args(request: StageRequest) -> dict[str, Any]:
    params = request.sampling_params
    return params.extra_args or {} if params else {}
