"""Asks `vllm serve` for the talker of Qwen3-Omni alone, and looks at what it would start."""

import tempfile
from pathlib import Path

from kv_patches.verify import Fault

_CONNECTOR = {"name": "MooncakeTransferEngineConnector", "extra": {"host": "127.0.0.1", "zmq_port": 25100}}
_DEPLOY = {
    "pipeline": "qwen3_omni_moe",
    "async_chunk": False,
    "connectors": {"edge": _CONNECTOR},
    "stages": [
        {"stage_id": 0},
        {"stage_id": 1, "input_connectors": {"from_stage_0": "edge"}},
        {"stage_id": 2, "input_connectors": {"from_stage_1": "edge"}},
    ],
}


def reproduce() -> str:
    # No other reproduction needs the API server, whose import takes seconds.
    from kv_patches.verify.harness import omni_stage

    with tempfile.TemporaryDirectory() as folder:
        words = omni_stage.write_model(Path(folder), _DEPLOY)
        try:
            arguments = omni_stage.parse(*words, "--standalone", "--stage-id", "1")
        except SystemExit:
            raise Fault("vllm serve: error: unrecognized arguments: --standalone") from None
        started = omni_stage.engine_arguments(omni_stage.configure(arguments))
    stages = [(each["stage_id"], each["model_stage"]) for each in started]
    if stages != [(1, "talker")]:
        raise Fault(f"--standalone --stage-id 1 would start the stages {stages}")
    return "--standalone --stage-id 1 configures the talker of Qwen3-Omni alone"
