"""vllm-omni's own model runners, on vLLM's CPU runner."""

import torch
import torch_cpu_platform.worker  # noqa: F401  (it puts the kernels in place)
from vllm.config import set_current_vllm_config
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes
from vllm_omni.worker.gpu_ar_model_runner import GPUARModelRunner
from vllm_omni.worker.gpu_generation_model_runner import GPUGenerationModelRunner
from vllm_omni.worker.mixins import OmniWorkerMixin

from toy_omni_pipeline import experts

experts.install()
# Pinning needs a driver.
torch.Tensor.pin_memory = lambda self, *_, **__: self


class ARRunner(GPUARModelRunner, CPUModelRunner):
    pass


class GenerationRunner(GPUGenerationModelRunner, CPUModelRunner):
    pass


class _ToyWorker(OmniWorkerMixin, Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        self.parallel_config.disable_custom_all_reduce = True
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.use_v2_model_runner = False
        self.model_runner = self.model_runner_cls(self.vllm_config, self.device)

    def load_model(self, *_, **__):
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model()

    def determine_available_memory(self):
        return 1 << 26

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0.0, encoder=0.0)


class ARWorker(_ToyWorker):
    model_runner_cls = ARRunner


class GenerationWorker(_ToyWorker):
    model_runner_cls = GenerationRunner
