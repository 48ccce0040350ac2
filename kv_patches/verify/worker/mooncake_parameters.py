from kv_patches.verify import Fault
from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake


def reproduce() -> str:
    with RoutedMooncake() as pair:
        incomplete = {"do_remote_prefill": True, "transfer_id": "a", "remote_engine_id": "prefill"}
        if pair.finish(pair.post(pair.decode, {"prompt": [7] * 8}, incomplete)).outcome != "right":
            raise Fault("a request without remote_bootstrap_addr waits for ever for a pull that never starts")
        if pair.route({"prompt": [[1] * 10, [2] * 10]}).outcome != "right" or any(pair.taken_blocks()):
            raise Fault("a list of two prompts got a wrong answer, or leaked blocks")
        if pair.route({"prompt": [3] * 10}, {"prompt": [4] * 10}).outcome not in ("right", "error"):
            raise Fault("a request was answered from the KV of another prompt")
    return "incomplete parameters and a list of prompts were computed locally, and another's KV was refused"
