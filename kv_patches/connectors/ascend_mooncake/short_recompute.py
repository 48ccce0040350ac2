"""With DCP and the recompute scheduler, a decode server runs a prompt's last token as a prefill.

Cause: the DCP metadata builders count a short recomputation as a decode only if
`is_pd_decode_recompute_scheduler_enabled()` says so. It asks the current vLLM config, and metadata
is built outside any current-config context, so it says no.

Rule: while a DCP builder splits a batch, that question is answered from the builder's own config.
Other builders, such as GDN's, split as before.
"""

import ast
from contextvars import ContextVar
from typing import Any

from kv_patches.engine.protocols import Result
from kv_patches.runtime import ASCEND, Cure, Inner, Patch, Side, Sign, activity, defines, mentions, release
from kv_patches.runtime.build import Build

QUESTION = "is_pd_decode_recompute_scheduler_enabled"
SPLIT = "vllm_ascend.attention.utils"
ATTENTION = "vllm_ascend.attention.context_parallel.attention_cp"
MLA = "vllm_ascend.attention.mla_v1"
SFA = "vllm_ascend.attention.context_parallel.sfa_cp"
_builder_config: ContextVar[object] = ContextVar("builder_config", default=None)


def split_with_config(split: Inner[Result], builder: Any, *args: Any, **kwargs: Any) -> Result:
    # Called through the class on another kind of object, a wrapper finds `self` among the arguments.
    config = (args[0] if builder is None else builder).vllm_config
    if config.parallel_config.decode_context_parallel_size == 1:
        return split(*args, **kwargs)
    token = _builder_config.set(config)
    try:
        return split(*args, **kwargs)
    finally:
        _builder_config.reset(token)


def ask_with_config(ask: Inner[bool], vllm_config: object = None) -> bool:
    return ask(_builder_config.get() if vllm_config is None else vllm_config)


def _falls_back_to_ascend_config(build: Build) -> bool:
    question = build.source.find(f"vllm_ascend.utils:{QUESTION}")
    return question is not None and "get_ascend_config().vllm_config" in ast.unparse(question)


PATCH = Patch(
    name="dcp.short-recompute",
    symptom="With DCP and the recompute scheduler, a decode server runs a prompt's last token as a prefill",
    upstream=(
        Cure("https://github.com/vllm-project/vllm-ascend/pull/16487"),
        "https://github.com/vllm-project/vllm-ascend/pull/16833",
    ),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("==0.27.1"),
    not_needed={
        "this build takes every short chunk for a decode": release(ASCEND, "<0.23")
        & ~mentions(SPLIT, "treat_short_extends_as_decodes"),
        "this build finds its config outside a current-config context": Sign(_falls_back_to_ascend_config),
        # Later releases have no DCP builder for plain attention.
        "its DCP builders ask with their own config": mentions(MLA, QUESTION)
        & mentions(SFA, QUESTION)
        & (mentions(ATTENTION, QUESTION) | ~defines(ATTENTION)),
    },
    side=Side.DECODE,
    active_if=lambda config: (
        activity.is_consumer(config) and config.parallel_config.decode_context_parallel_size > 1
    ),
)
