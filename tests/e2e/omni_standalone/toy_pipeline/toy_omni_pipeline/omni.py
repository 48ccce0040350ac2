import torch
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

from toy_omni_pipeline.platform import ToyPlatform


def _always(value):
    return classmethod(lambda cls, *_, **__: value)


class ToyOmniPlatform(OmniPlatform, ToyPlatform):
    _omni_enum = OmniPlatformEnum.OOT
    get_omni_ar_worker_cls = _always("toy_omni_pipeline.workers.ARWorker")
    get_omni_generation_worker_cls = _always("toy_omni_pipeline.workers.GenerationWorker")
    get_default_stage_config_path = _always("vllm_omni/deploy")
    get_torch_device = _always(torch.device("cpu"))
    get_device_count = _always(1)
    get_device_version = _always(None)
    get_free_memory = _always(1 << 30)
    supports_torch_inductor = _always(False)
    synchronize = _always(None)
