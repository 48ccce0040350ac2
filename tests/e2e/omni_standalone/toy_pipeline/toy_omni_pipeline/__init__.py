"""For vllm-omni from 0.26: a weightless pipeline, random weights for its own, and a platform for the CPU.

It does nothing unless TOY_OMNI_PIPELINE names a device. With "cpu" it brings the platform too.
TOY_OMNI_FORK=1 forks engines and workers where vllm-omni would spawn them, which saves each its imports.
"""

import multiprocessing
import os

VARIABLE = "TOY_OMNI_PIPELINE"


def vllm_platform():
    return "toy_omni_pipeline.platform.ToyPlatform" if os.environ.get(VARIABLE) == "cpu" else None


def omni_platform():
    return "toy_omni_pipeline.omni.ToyOmniPlatform" if os.environ.get(VARIABLE) == "cpu" else None


def register():
    if not os.environ.get(VARIABLE):
        return
    from vllm.model_executor.models import ModelRegistry
    from vllm_omni.config.pipeline_registry import register_pipeline
    from vllm_omni.core.sched import omni_scheduling_coordinator as coordinator
    from vllm_omni.engine.stage_engine_core_client import StageEngineCoreClientBase
    from vllm_omni.model_executor.models.registry import OmniModelRegistry

    from toy_omni_pipeline import models, pipelines, weights

    for known in (ModelRegistry, OmniModelRegistry):
        for model in (models.ToyThinker, models.ToyVocoder):
            known.register_model(model.__name__, model)
    register_pipeline(pipelines.PIPELINE)
    weights.install()
    if not pipelines.ASKS_FOR_PAYLOADS:
        coordinator._FULL_PAYLOAD_INPUT_STAGES |= {("ToyVocoder", "code2wav")}
    # Its own finds an address by connecting to a public resolver.
    StageEngineCoreClientBase._detect_local_ip = staticmethod(lambda: "127.0.0.1")
    if os.environ.get("TOY_OMNI_FORK"):
        from vllm.model_executor.models import registry
        from vllm.v1.executor import multiproc_executor
        from vllm_omni.engine import stage_engine_core_proc_manager

        # vLLM would start a Python to look at each model's class.
        registry._run_in_subprocess = lambda call: call()
        for module in (stage_engine_core_proc_manager, multiproc_executor):
            module.get_mp_context = lambda: multiprocessing.get_context("fork")
