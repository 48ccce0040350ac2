"""A standalone vocoder outlives codes that its model cannot decode.

In a pipeline a vocoder's codes come from the talker. Here they may come from a client, and only the
model knows all that it requires of them. So an error in its forward pass fails the requests of that
batch, and not the engine. A vocoder keeps nothing from one step to the next that the error could spoil.
"""

from collections.abc import Callable
from types import ModuleType

from kv_patches.omni.standalone import wire
from kv_patches.omni.standalone.engine_types import StageModelRunner
from kv_patches.runtime import logger, own_class, wrap


def apply(name: str, module: ModuleType) -> None:
    wrap(own_class(module, name), "__init__", _init)


def _init(inner: Callable[[], None], runner: StageModelRunner) -> None:
    inner()
    if wire.edges_of(runner.model_config) and runner.model_config.stage_id > 0:
        wrap(runner, "_run_generation_model", _decode)


def _decode(inner: Callable[[], object]) -> object:
    try:
        return inner()
    except Exception:
        import torch
        from vllm_omni.model_executor.models.output_templates import OmniOutput

        logger.exception("kv-patches: the model could not decode a batch, whose requests fail")
        # Every request of the batch gets it, beside what other steps made of its codes.
        return OmniOutput(None, {wire.MODEL_FAILED: torch.ones(1)})
