"""Asks a running server's workers what is patched in them."""

import os
from pathlib import Path

ARGUMENTS = ("--worker-extension-cls", "tests.e2e.probe.Probe")
_ROOT = str(Path(__file__).resolve().parents[2])
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [_ROOT, os.environ.get("PYTHONPATH")])),
}


class Probe:
    """vLLM mixes it into each worker's class."""

    def kv_patches_probe(self):
        import wrapt
        from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator

        from kv_patches.runtime import activation

        return {
            "pid": os.getpid(),
            "states": {name: state.value for name, state in activation.states().items()},
            "wrapped": isinstance(vars(KVOutputAggregator)["aggregate"], wrapt.FunctionWrapper),
        }


def assert_workers_are_patched(server, count):
    import httpx

    response = httpx.post(
        f"{server.url}/collective_rpc", json={"method": "kv_patches_probe"}, timeout=60, trust_env=False
    )
    workers = response.raise_for_status().json()["results"]
    assert len({worker["pid"] for worker in workers} - {server.pid}) == count
    for worker in workers:
        assert worker["wrapped"]
        assert worker["states"]["worker.rank-count"] == "applied"
