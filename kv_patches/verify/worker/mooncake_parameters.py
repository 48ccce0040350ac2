from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector import factory

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine

SETUP = engine.Setup(transfer={"kv_connector": "MooncakeConnector", "kv_role": "kv_consumer"})


def decoder_with_request(**parameters: Any) -> Any:
    # On 0.18 a server turns the hybrid cache manager off for this connector. One group does not need it.
    with mock.patch.object(factory, "supports_hma", return_value=True):
        scheduler = engine.make_scheduler(SETUP)
    sampling = {"extra_args": {"kv_transfer_params": {"do_remote_prefill": True, **parameters}}}
    scheduler.add_request(engine.make_request(SETUP, "a", [7] * 8, 1, sampling))
    return scheduler


def reproduce() -> str:
    step = decoder_with_request(transfer_id="a", remote_engine_id="prefill").schedule()
    if not step.num_scheduled_tokens and not step.kv_connector_metadata.reqs_to_recv:
        raise Fault("a request without remote_bootstrap_addr waits for ever for a pull that never starts")
    return "a request without remote_bootstrap_addr was computed on the decode server"
