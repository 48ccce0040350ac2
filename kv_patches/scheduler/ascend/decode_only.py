"""Symptom: a vllm-ascend decode server of a DeepSeek model dies at a request that it has to prefill.

Cause: on a KV consumer, its MLA and SFA layers free their unfused projections once the fused decode operator
has copies of them. A prefill still needs those. Any request that finds no KV causes one: a plain request, a
misrouted prefill leg, a failed load under `recompute`, or a preempted request.

Rule: a worker notes that a layer has freed them, and the engine core asks at start-up. `local_prefill` then
fails each request that would not run as a decode. No setting is taken for evidence, since the conditions
under which a layer frees them differ with each release, device and quantization.
"""

import itertools
from typing import Any, Protocol

from kv_patches.engine.added_fields import STEP_LIMIT
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Result
from kv_patches.runtime import ASCEND, Inner, Message, Patch, Side, activity, logger
from kv_patches.scheduler import local_prefill
from kv_patches.scheduler.local_prefill import StepLimit


class _FusedLayer(Protocol):
    vllm_config: Any
    q_proj: Any


class _AskingCore(Protocol):
    model_executor: Any


def note_freed(fuse: Inner[Result], layer: _FusedLayer | None, *args: Any, **kwargs: Any) -> Result:
    result = fuse(*args, **kwargs)
    # Called through the class on another kind of object, a wrapper finds `self` among the arguments.
    fused = args[0] if layer is None else layer
    config, weight = fused.vllm_config, fused.q_proj.weight
    if config.kv_transfer_config is not None and (weight is None or not weight.numel()):
        # MLA takes any chunk as long as a draft's for a decode. SFA takes one token after some KV.
        is_sparse, speculative = is_kind(fused, "AscendSFA"), config.speculative_config
        drafts = 0 if is_sparse or not speculative else speculative.num_speculative_tokens
        local_prefill.set_limit(config, StepLimit(1 + drafts, is_sparse))
    return result


def add_report(worker_class: type) -> None:
    setattr(worker_class, STEP_LIMIT, property(_report))


def _report(worker: object) -> list[tuple[int, bool]]:
    """The limits that this worker's layers have set, as plain data. Its process serves only one server."""
    return [(limit.tokens, limit.is_sparse) for limit in local_prefill.LIMITS.values()]


def ask_workers(initialize: Inner[Result], core: _AskingCore, vllm_config: Any) -> Result:
    result, transfer = initialize(vllm_config), vllm_config.kv_transfer_config
    if transfer is not None and transfer.is_kv_consumer and vllm_config.model_config.use_mla:
        # A worker that lacks the package can run a builtin too, and reports nothing.
        reports = core.model_executor.collective_rpc(getattr, args=(STEP_LIMIT, ()))
        for limit in itertools.chain(*reports):
            local_prefill.set_limit(vllm_config, StepLimit(*limit))
        if any(reports):
            logger.info(
                "kv-patches: this server has freed its prefill weights, so a request without KV fails"
            )
    return result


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
    messages=(Message("Cannot access storage of UndefinedTensorImpl", is_common=True),),
    cause="The decode server had to prefill a request, and had freed the weights for that",
    side=Side.DECODE,
    active_if=activity.is_consumer,
)
