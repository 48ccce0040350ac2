"""The prompts of the end-to-end tests, and the settings that starve a server of blocks."""

from dataclasses import dataclass

from tests.e2e import tiny_model


@dataclass(frozen=True)
class Workload:
    prompts: list
    max_tokens: int

    @property
    def prompt_tokens(self):
        return sum(map(len, self.prompts))


LONG_PROMPTS = Workload(tiny_model.prompts(96, 40, 400), max_tokens=8)
LONG_ANSWERS = Workload(tiny_model.prompts(16, 40, 120, seed=1), max_tokens=128)
DISCONNECTS = Workload(tiny_model.prompts(24, 40, 120, seed=2), max_tokens=8)
CRASH = Workload(tiny_model.prompts(40, 40, 120, seed=3), max_tokens=8)


def pool(tokens, device):
    block_size = 128 if device == "npu" else 32
    return "--num-gpu-blocks-override", tokens // block_size


def starved_prefill(device):
    """Many prompts advance side by side in small chunks, until the pool runs out."""
    return *pool(768, device), "--long-prefill-token-threshold", 64
