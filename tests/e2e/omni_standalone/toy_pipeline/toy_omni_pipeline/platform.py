from torch_cpu_platform.platform import TorchCpuPlatform


class ToyPlatform(TorchCpuPlatform):
    device_control_env_var = "TOY_VISIBLE_DEVICES"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.compilation_config.max_cudagraph_capture_size = 0

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
