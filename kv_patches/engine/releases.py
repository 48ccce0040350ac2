"""The differences between releases that the other files of this folder depend on."""

from kv_patches.engine.addresses import CONNECTORS
from kv_patches.runtime import VLLM, defines, release

HAS_V1_RUNNER = defines("vllm.v1.worker.gpu_model_runner:GPUModelRunner._update_states")

HIDDEN_STATES = f"{CONNECTORS}.example_hidden_states_connector:ExampleHiddenStatesConnector"
HIDDEN_STATES_HAS_THREADS = defines(HIDDEN_STATES) & release(VLLM, ">=0.22")


def writes_hidden_states_at_once(connector: object) -> bool:
    """From 0.22 the connector has threads, which write a request's file after the request has finished."""
    return "_executor" not in vars(connector)
