"""LoRA: the manager that a runner tells which adapter each token has. An adapter has no weights."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from vllm.lora.request import LoRARequest

from kv_patches.verify import Fault
from kv_patches.verify.harness.server.device import do_nothing


def request(adapter: int) -> Any:
    return LoRARequest(f"adapter-{adapter}", adapter, f"adapter-{adapter}") if adapter else None


class Adapters:
    add_dummy_lora = remove_all_adapters = supports_tower_connector_lora = do_nothing
    dummy_lora_cache = contextlib.nullcontext
    get_dummy_lora_warmup_rank = int

    def __init__(self, most: int) -> None:
        self.by_token: Sequence[int] = ()
        self._most = most

    def set_active_adapters(self, requests: Collection[Any], mapping: Any) -> None:
        if len(requests) > self._most:
            raise Fault(f"a step has {len(requests)} adapters, and max_loras is {self._most}")
        self.by_token = mapping.index_mapping

    def give_to(self, runner: Any) -> None:
        runner.lora_manager = self
        runner.load_lora_model = lambda model, *configs: model
