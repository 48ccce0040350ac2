import os
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector import factory

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver


def decode_server(reads: bool = True, **settings: object) -> Driver:
    """Its scheduler alone, whose messages to the prefill server go nowhere."""
    extra = {"read_mode": reads, "handshake_port": 1, "notify_port": 1}
    transfer = {
        "kv_connector": "MoRIIOConnector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": extra,
    }
    with (
        mock.patch.dict(os.environ, VLLM_MORIIO_CONNECTOR_READ_MODE=str(reads)),  # Up to 0.23.
        # In place of --disable-hybrid-kv-cache-manager.
        mock.patch.object(factory, "supports_hma", return_value=True),
    ):
        server = Driver(engine.changed(engine.Setup(transfer=transfer), **settings))
    half = server.scheduler.connector.connector_scheduler
    half.send_notify_block = half._send_transfer_release = mock.Mock()
    return server


def reproduce() -> str:
    server = decode_server()
    server.add_request("plain", range(10))
    if (computed := server.scheduler.schedule().num_scheduled_tokens["plain"]) < 10:
        raise Fault(f"a request with no hand-off computed {computed} of its 10 tokens, and loaded none")
    return "a request with no hand-off computed its whole prompt on a MoRIIO decode server"
