"""With DCP and the recompute scheduler, a decode server returns wrong tokens after a chunk of one token.

Cause: the model runner and the attention's metadata builder each split a batch into decodes and prefills,
and the runner's lengths of KV are right only if they agree. Of the short chunks, the runner takes only a
prompt's recomputed last token for a decode. The builders take all of them, such as a prompt of one token, if
`is_pd_decode_recompute_scheduler_enabled()` says so. On 0.27.1 most take none, since that function asks the
current vLLM config, and metadata is built outside any current-config context.

Rule: in a step with a recomputed last token, a DCP builder gets that question answered from its own config.
Other builders, such as GDN's, split as before. Whenever the builders take short chunks for decodes, the
runner does too.
"""

from contextvars import ContextVar
from typing import Any, Protocol

from kv_patches.connectors.ascend_mooncake import releases
from kv_patches.engine.protocols import Result
from kv_patches.runtime import ASCEND, Cure, Inner, Patch, Side, activity, mentions, release

_builder_config: ContextVar[object] = ContextVar("builder_config", default=None)
_short_chunks_are_decodes = ContextVar("short_chunks_are_decodes", default=True)
"""To the builders of the worker's current step, if the server has the recompute scheduler."""


class _Manager(Protocol):
    """The part of the model runner that prepares a step for context parallelism."""

    vllm_config: Any
    use_sparse: bool
    decode_threshold: int
    pd_decode_recompute_scheduler_enabled: bool


def count_as_builders_do(classify: Inner[Any], manager: _Manager, num_scheduled_tokens: Any) -> Any:
    """Returns a NumPy mask of the batch's decodes."""
    decodes = classify(num_scheduled_tokens)
    has_pcp = manager.vllm_config.parallel_config.prefill_context_parallel_size > 1
    if has_pcp or not (manager.pd_decode_recompute_scheduler_enabled and _short_chunks_are_decodes.get()):
        return decodes
    # To a builder, the prefills start at the first long chunk.
    return (num_scheduled_tokens > manager.decode_threshold).cumsum() == 0


def note_recomputation(
    classify: Inner[Any],
    manager: _Manager,
    num_scheduled_tokens: Any,
    num_computed_tokens: Any,
    num_prompt_tokens: Any,
) -> Any:
    """A step with none keeps its split, since with draft tokens a batch's decodes must be equally long."""
    decodes = classify(num_scheduled_tokens, num_computed_tokens, num_prompt_tokens)
    # The builder of dense MLA asks with its own config in every step.
    is_dense_mla = manager.vllm_config.model_config.use_mla and not manager.use_sparse
    _short_chunks_are_decodes.set(is_dense_mla or (num_computed_tokens < num_prompt_tokens)[decodes].any())
    return decodes


def split_with_config(split: Inner[Result], builder: Any, *args: Any, **kwargs: Any) -> Result:
    # Called through the class on another kind of object, a wrapper finds `self` among the arguments.
    config = (args[0] if builder is None else builder).vllm_config
    if config.parallel_config.decode_context_parallel_size == 1 or not _short_chunks_are_decodes.get():
        return split(*args, **kwargs)
    token = _builder_config.set(config)
    try:
        return split(*args, **kwargs)
    finally:
        _builder_config.reset(token)


def ask_with_config(ask: Inner[bool], vllm_config: object = None) -> bool:
    return ask(_builder_config.get() if vllm_config is None else vllm_config)


PATCH = Patch(
    name="dcp.short-recompute",
    symptom="With DCP and the recompute scheduler, a decode server returns wrong tokens",
    upstream=(
        Cure("https://github.com/vllm-project/vllm-ascend/pull/16487"),
        "https://github.com/vllm-project/vllm-ascend/pull/16833",
    ),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.23,<0.31"),
    not_needed={
        "this build takes every short chunk for a decode": release(ASCEND, "<0.23")
        & ~mentions(releases.SPLIT, "treat_short_extends_as_decodes"),
        "its DCP builders ask with their own config, and its runner counts no decodes": (
            ~releases.LOSES_CONFIG & ~releases.HAS_PCP_MANAGER & ~releases.HAS_DCP_MANAGER
        ),
    },
    side=Side.DECODE,
    active_if=lambda config: (
        activity.is_consumer(config) and config.parallel_config.decode_context_parallel_size > 1
    ),
)
