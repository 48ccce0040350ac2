from kv_patches.verify import Fault
from kv_patches.verify.harness.reports.decoder import Decoder


def server_with_request(parameters: object, role: str = "kv_consumer") -> Decoder:
    server = Decoder(connector={"kv_connector": "MooncakeConnector", "kv_role": role})
    sampling = {"extra_args": {"kv_transfer_params": parameters}}
    server.add_request("a", [7] * 8, sampling=sampling)
    return server


def reproduce() -> str:
    parameters = {"do_remote_prefill": True, "transfer_id": "a", "remote_engine_id": "prefill"}
    step = server_with_request(parameters).scheduler.schedule()
    if not step.num_scheduled_tokens and not step.kv_connector_metadata.reqs_to_recv:
        raise Fault("a request without remote_bootstrap_addr waits for ever for a pull that never starts")
    return "a request without remote_bootstrap_addr was computed on the decode server"
