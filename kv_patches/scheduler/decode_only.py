"""Symptom: a vllm-ascend decode server of a DeepSeek model dies at a request that it has to prefill.

Cause: on a KV consumer, its MLA and SFA layers free their unfused projections once the fused decode operator
has copies of them. A prefill still needs those. Any request that finds no KV causes one: a plain request, a
misrouted prefill leg, a failed load under `recompute`, or a preempted request.

Rule: a worker notes that a layer has freed them, and the engine core asks at start-up. `local_prefill` then
fails each request that would not run as a decode. No setting is taken for evidence, since the conditions
under which a layer frees them differ with each release, device and quantization.
"""

import ast
import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.engine.protocols import Result
from kv_patches.runtime import (
    ASCEND,
    Hook,
    Message,
    Patch,
    Side,
    Sign,
    activity,
    defines,
    logger,
    members,
    own_class,
    wrap,
)
from kv_patches.runtime.build import Build
from kv_patches.scheduler import local_prefill
from kv_patches.scheduler.local_prefill import StepLimit

_MLA, _SFA = "vllm_ascend.attention.mla_v1", "vllm_ascend.attention.sfa_v1"
_FUSE = "_process_weights_for_fused"
_REPORT = "kv_patches_step_limit"


class _FusedLayer(Protocol):
    vllm_config: Any
    q_proj: Any


class _AskingCore(Protocol):
    model_executor: Any


def _note_freed(
    is_sparse: bool, fuse: Callable[..., Result], layer: _FusedLayer | None, *args: Any, **kwargs: Any
) -> Result:
    result = fuse(*args, **kwargs)
    # Called through the class on another kind of object, a wrapper finds `self` among the arguments.
    fused = args[0] if layer is None else layer
    config, weight = fused.vllm_config, fused.q_proj.weight
    if config.kv_transfer_config is not None and (weight is None or not weight.numel()):
        # MLA takes any chunk as long as a draft's for a decode. SFA takes one token after some KV.
        drafts = (
            0
            if is_sparse or not config.speculative_config
            else config.speculative_config.num_speculative_tokens
        )
        local_prefill.set_limit(config, StepLimit(1 + drafts, is_sparse))
    return result


def _report(worker: object) -> list[tuple[int, bool]]:
    """The limits that this worker's layers have set, as plain data. Its process serves only one server."""
    return [(limit.tokens, limit.is_sparse) for limit in local_prefill.LIMITS.values()]


def _ask_workers(initialize: Callable[[Any], Result], core: _AskingCore, vllm_config: Any) -> Result:
    result, transfer = initialize(vllm_config), vllm_config.kv_transfer_config
    if transfer is not None and transfer.is_kv_consumer and vllm_config.model_config.use_mla:
        # A worker that lacks the package can run a builtin too, and reports nothing.
        reports = core.model_executor.collective_rpc(getattr, args=(_REPORT, ()))
        for limit in itertools.chain(*reports):
            local_prefill.set_limit(vllm_config, StepLimit(*limit))
        if any(reports):
            logger.info(
                "kv-patches: this server has freed its prefill weights, so a request without KV fails"
            )
    return result


def _fusing(module_name: str, owner: str, suffix: str, when: Sign) -> Hook:
    def apply(module: ModuleType) -> None:
        wrap(own_class(module, owner), _FUSE + suffix, functools.partial(_note_freed, module_name == _SFA))

    return Hook(module_name, apply, members(owner, f"{_FUSE}{suffix}(...)", "vllm_config", "q_proj"), when)


def _sfa_asks_for_a_decode(before: str) -> Sign:
    """Whether an `if` of SFA's forward pass tests the kind of step, and mentions `before`."""
    address = f"{_SFA}:AscendSFAImpl.forward"

    def holds(build: Build) -> bool:
        forward = build.source.find(address)
        branches = [node for node in ast.walk(forward) if isinstance(node, ast.If)] if forward else []
        return any(
            "attn_state" in (test := ast.unparse(node.test)) and before in test + ast.unparse(node.body[0])
            for node in branches
        )

    return Sign(holds, (address,))


def _patch_worker(module: ModuleType) -> None:
    setattr(own_class(module, "NPUWorker"), _REPORT, property(_report))


def _patch_core(module: ModuleType) -> None:
    wrap(own_class(module, "EngineCore"), "_initialize_kv_caches", _ask_workers)


_FUSES_BOTH_KINDS = defines(f"{_MLA}:AscendMLAImpl.{_FUSE}")
# In other releases, SFA's fused operators run a prefill too.
_ONLY_DECODES = _sfa_asks_for_a_decode("PreprocessType.NATIVE")
_PROLOG_ONLY_DECODES = _ONLY_DECODES | _sfa_asks_for_a_decode("enable_sfa_prolog_v3")

PATCH = Patch(
    name="worker.ascend-decode-only",
    symptom="A vllm-ascend decode server that has freed its prefill weights dies at a request without KV",
    upstream=(
        "https://github.com/vllm-project/vllm-ascend/issues/11882",
        "https://github.com/vllm-project/vllm-ascend/pull/14216",
    ),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.18"),
    not_needed={},
    hooks=(
        _fusing(_MLA, "AscendMLAImpl", "", when=_FUSES_BOTH_KINDS),
        _fusing(_MLA, "AscendMLAImpl", "_mlapo", when=~_FUSES_BOTH_KINDS),
        _fusing(_SFA, "AscendSFAImpl", "_mlapo", when=_ONLY_DECODES),
        _fusing(_SFA, "AscendSFAImpl", "_prolog_v3", when=_PROLOG_ONLY_DECODES),
        Hook("vllm_ascend.worker.worker", _patch_worker, ("NPUWorker",)),
        Hook(
            "vllm.v1.engine.core",
            _patch_core,
            (
                *members("EngineCore", "_initialize_kv_caches(vllm_config)", "model_executor"),
                "vllm.v1.executor.abstract:Executor.collective_rpc",
                "vllm.config.model:ModelConfig.use_mla",
            ),
        ),
        *local_prefill.HOOKS,
    ),
    messages=(Message("Cannot access storage of UndefinedTensorImpl", is_common=True),),
    cause="The decode server had to prefill a request, and had freed the weights for that",
    side=Side.DECODE,
    active_if=activity.is_consumer,
)
