from dataclasses import replace

from kv_patches.verify import Fault
from kv_patches.verify.harness.handoff.nixl import RoutedNixl
from kv_patches.verify.harness.handoff.pairs import SETUP


def reproduce() -> str:
    with RoutedNixl(replace(SETUP, windows=(None, 8))) as pair:
        for length in range(12, 16):
            if pair.route({"prompt": [length] * length}).outcome != "right":
                raise Fault(f"with a window of 8, a prompt of {length} tokens got a wrong answer")
    return "with a window of 8, prompts that end at each place in a block got the right answer"
