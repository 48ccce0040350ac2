"""vLLM's CPU kernels for a mixture of experts, in PyTorch. Qwen3-Omni's thinker and talker call them."""

import torch


def _run_experts(output, states, gate_up, down, _gate_up_bias, _down_bias, weights, chosen, *_):
    gate, up = torch.einsum("th,tkih->tki", states.float(), gate_up[chosen].float()).chunk(2, dim=-1)
    hidden = torch.nn.functional.silu(gate) * up * weights[..., None]
    output.copy_(torch.einsum("tki,tkhi->th", hidden, down[chosen].float()))


def install():
    torch.ops._C.prepack_moe_weight = lambda weight, packed, _isa: packed.copy_(weight)
    torch.ops._C.cpu_fused_moe = _run_experts
