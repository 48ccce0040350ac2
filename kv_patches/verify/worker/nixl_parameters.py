from kv_patches.verify import Fault
from kv_patches.verify.harness.handoff.nixl import RoutedNixl


def reproduce() -> str:
    with RoutedNixl() as pair:
        if pair.route({"prompt": [[1] * 10, [2] * 10]}).outcome != "right":
            raise Fault("of a list of two prompts, one was answered from the other's KV")
        if pair.route({"prompt": [3] * 10}, {"prompt": [4] * 10}).outcome != "right":
            raise Fault("a request was answered from the hand-off of another prompt")
    return "a list of two prompts, and a request with another's hand-off, got their own answers"
