"""Importing this puts the CPU in the NPU's place. It must come before any import of vLLM."""

import functools
import importlib.metadata
import itertools
from types import SimpleNamespace

import torch
import wrapt

from kv_patches.verify.harness import ascend, triton_on_cpu
from kv_patches.verify.harness.server import device
from tests.e2e.ascend.npu_on_cpu import operators

MEMORY = 128 << 20
ASCEND_910B = 220
NAME_THEIR_DEVICE = (
    "worker.worker",
    "distributed.kv_transfer.kv_p2p.mooncake_layerwise_connector",
    "distributed.kv_transfer.kv_pool.ascend_store.backend.mooncake_backend",
)
FACTORIES = ("arange", "as_tensor", "empty", "full", "ones", "rand", "randn", "tensor", "zeros")

PLUGINS = {
    "vllm.platform_plugins": {"ascend": "register"},
    "vllm.general_plugins": {"ascend_kv_connector": "register_connector", "ascend_model": "register_model"},
}


def _set_on_import(module, **names):
    wrapt.register_post_import_hook(lambda imported: vars(imported).update(names), module)


def _answer(module, **answers):
    """Gives the module functions that always return the same."""
    vars(module).update({name: lambda *_, answer=answer: answer for name, answer in answers.items()})


class _TorchWith:
    """What one module sees as `torch`."""

    def __init__(self, **names):
        vars(self).update(names)

    def __getattr__(self, name):
        return getattr(torch, name)


def _install_operators():
    vars(importlib.import_module("torch_npu")).update(operators.OF_TORCH_NPU)
    vars(torch.ops.npu).update(operators.OF_TORCH_NPU)
    vars(torch.ops._C_ascend).update(operators.OF_VLLM_ASCEND)
    _set_on_import("vllm_ascend.utils", _CUSTOM_OP_ENABLED=True, register_device_print=device.do_nothing)
    vars(importlib.import_module("torch_npu.atb")).update(operators.OF_ATB)
    _set_on_import("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=device.do_nothing)
    # NumPy runs the Triton kernels that keep the runner's books. RoPE takes the operator instead.
    triton_on_cpu.install()
    _set_on_import("vllm_ascend.ops.triton.triton_utils", _NUM_AICORE=1, _NUM_VECTORCORE=1)
    _set_on_import("vllm_ascend.ops.rotary_embedding", HAS_TRITON=False)
    _set_on_import("vllm_ascend.model_executor.warmup.kernel_warmup", kernel_warmup=device.do_nothing)
    # MLA rounds a prefill to bfloat16 for the NPU's operator. An answer would then depend on its chunks.
    _set_on_import("vllm_ascend.attention.mla_v1", torch=_TorchWith(bfloat16=torch.float32))
    wrapt.wrap_function_wrapper(torch.library.Library, "impl", _register_for_cpu)


def _register_for_cpu(register, library, args, kwargs):
    """vllm-ascend registers its Python operators for the NPU's tensors."""
    if library.ns == "vllm" and kwargs.get("dispatch_key") == "PrivateUse1":
        kwargs = {**kwargs, "dispatch_key": "CPU"}
    return register(*args, **kwargs)


def _install_device():
    device.install(torch.npu)
    for runner in ("vllm_ascend.worker.model_runner_v1", "vllm_ascend.worker.v2.model_runner"):
        wrapt.register_post_import_hook(device.install, runner)
    _answer(
        torch.npu,
        is_available=True,
        is_current_stream_capturing=False,
        device_count=8,
        get_soc_version=ASCEND_910B,
        get_device_name="Ascend910B",
        get_device_properties=SimpleNamespace(cube_core_num=1, uuid="0", total_memory=MEMORY),
        default_stream=device.Stream(),
        manual_seed_all=None,
    )
    # Releases ask about the device's memory in any of these. A worker expects some of it to be taken.
    free = itertools.count(MEMORY, -1)
    for module in (torch.npu, torch.cpu, torch.accelerator):
        module.mem_get_info = module.get_memory_info = lambda *_: (next(free), MEMORY)
        _answer(module, memory_allocated=0, memory_reserved=0, max_memory_allocated=0)
        _answer(module, memory_stats={}, reset_peak_memory_stats=None)
    torch.Tensor.npu = lambda tensor, *_, **__: tensor.clone()
    for name in FACTORIES:
        setattr(torch, name, functools.partial(_make_on_cpu, getattr(torch, name)))
    wrapt.register_post_import_hook(_use_cpu_tensors, "vllm_ascend.platform")
    wrapt.register_post_import_hook(_map_slots_on_the_device, "vllm_ascend.worker.block_table")
    for module in NAME_THEIR_DEVICE:
        _set_on_import(f"vllm_ascend.{module}", torch=_TorchWith(device=lambda _: torch.device("cpu")))
    _set_on_import("vllm_ascend.cpu_binding", bind_cpus=device.do_nothing)


def _make_on_cpu(make, *args, **kwargs):
    place = kwargs.get("device")
    if isinstance(place, int) or (isinstance(place, str) and place.startswith("npu")):
        kwargs["device"] = "cpu"
    return make(*args, **kwargs)


def _use_cpu_tensors(module):
    module.NPUPlatform.device_type, module.NPUPlatform.dispatch_key = "cpu", "CPU"


def _map_slots_on_the_device(module):
    """Under DCP, the block table takes positions on a CPU to mean that its buffers on the host are wanted."""

    def swap(table):
        for buffer in (table.block_table, table.slot_mapping):
            buffer.cpu, buffer.gpu = buffer.gpu, buffer.cpu

    def compute(inner, table, args, kwargs):
        if table.dcp_world_size == 1:
            return inner(*args, **kwargs)
        swap(table)
        inner(*args, **kwargs)
        return swap(table)

    wrapt.wrap_function_wrapper(module.BlockTable, "compute_slot_mapping", compute)


def _install_transports():
    def over_gloo(make, _, args, kwargs):
        return make(*args, **{**kwargs, "backend": "gloo", "pg_options": None})

    for name in ("init_process_group", "new_group"):
        wrapt.wrap_function_wrapper(torch.distributed, name, over_gloo)
    importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL.Options = SimpleNamespace
    wrapt.register_post_import_hook(_transfer_over_tcp, "mooncake.engine")
    wrapt.register_post_import_hook(_store_over_tcp, "mooncake.store")


def _transfer_over_tcp(mooncake):
    class TransferEngine(mooncake.TransferEngine):
        def initialize(self, host, metadata_server, protocol, device_name):
            return super().initialize(host, metadata_server, "tcp", "")

    mooncake.TransferEngine = TransferEngine


def _store_over_tcp(mooncake):
    class Store(mooncake.MooncakeDistributedStore):
        def setup(self, **settings):
            return super().setup(**{**settings, "protocol": "tcp"})

    mooncake.MooncakeDistributedStore = Store


def _with_ascend_plugins(find, _, args, kwargs):
    found, group = find(*args, **kwargs), kwargs.get("group")
    added = [
        importlib.metadata.EntryPoint(name, f"vllm_ascend:{function}", group)
        for name, function in PLUGINS.get(group, {}).items()
    ]
    return importlib.metadata.EntryPoints([*added, *found]) if added else found


# A release with no wheel is installed by copying its sources, which leaves it without entry points.
if not importlib.metadata.distribution("vllm-ascend").entry_points:
    wrapt.wrap_function_wrapper(importlib.metadata, "entry_points", _with_ascend_plugins)
ascend.install_stand_ins()
_install_operators()
_install_device()
_install_transports()
# vLLM inspects a model's class in a new process, which would have none of this.
_set_on_import("vllm.model_executor.models.registry", _run_in_subprocess=lambda inspect: inspect())
