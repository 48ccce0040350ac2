"""With DCP and the recompute scheduler, a decode server runs a prompt's last token as a prefill.

Cause: the DCP metadata builders count a short recomputation as a decode only if
`is_pd_decode_recompute_scheduler_enabled()` says so. It asks the current vLLM config, and metadata
is built outside any current-config context, so it says no.

Rule: while a DCP builder splits a batch, that question is answered from the builder's own config.
Other builders, such as GDN's, split as before.
"""

import ast
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol, TypeVar

from kv_patches.runtime import (
    ASCEND,
    Cure,
    Hook,
    Patch,
    Side,
    Sign,
    activity,
    defines,
    mentions,
    own_class,
    release,
    wrap,
)
from kv_patches.runtime.build import Build

_QUESTION = "is_pd_decode_recompute_scheduler_enabled"
_SPLIT = "vllm_ascend.attention.utils"
_ATTENTION = "vllm_ascend.attention.context_parallel.attention_cp"
_MLA = "vllm_ascend.attention.mla_v1"
_SFA = "vllm_ascend.attention.context_parallel.sfa_cp"

Result = TypeVar("Result")


class _ParallelConfig(Protocol):
    decode_context_parallel_size: int


class _BuilderConfig(Protocol):
    parallel_config: _ParallelConfig


class _MetadataBuilder(Protocol):
    vllm_config: _BuilderConfig


_builder_config: ContextVar[_BuilderConfig | None] = ContextVar("builder_config", default=None)


def _split_with_config(
    split: Callable[..., Result], builder: _MetadataBuilder | None, *args: Any, **kwargs: Any
) -> Result:
    # Called through the class on another kind of object, a wrapper finds `self` among the arguments.
    config = (args[0] if builder is None else builder).vllm_config
    if config.parallel_config.decode_context_parallel_size == 1:
        return split(*args, **kwargs)
    token = _builder_config.set(config)
    try:
        return split(*args, **kwargs)
    finally:
        _builder_config.reset(token)


def _ask_with_config(ask: Callable[[object], bool], vllm_config: object = None) -> bool:
    return ask(_builder_config.get() if vllm_config is None else vllm_config)


def _patch_split(module: ModuleType) -> None:
    wrap(module, _QUESTION, _ask_with_config)


def _builder(module: str, name: str, method: str, parameters: str) -> Hook:
    def apply(imported: ModuleType) -> None:
        wrap(own_class(imported, name), method, _split_with_config)

    seams = (
        f"{name}.{method}({parameters})",
        f"{name}.vllm_config",
        "vllm.config.parallel:ParallelConfig.decode_context_parallel_size",
    )
    return Hook(module, apply, seams, when=~mentions(module, _QUESTION))


def _falls_back_to_ascend_config(build: Build) -> bool:
    question = build.source.find(f"vllm_ascend.utils:{_QUESTION}")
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
        & ~mentions(_SPLIT, "treat_short_extends_as_decodes"),
        "this build finds its config outside a current-config context": Sign(_falls_back_to_ascend_config),
        # Later releases have no DCP builder for plain attention.
        "its DCP builders ask with their own config": mentions(_MLA, _QUESTION)
        & mentions(_SFA, _QUESTION)
        & (mentions(_ATTENTION, _QUESTION) | ~defines(_ATTENTION)),
    },
    hooks=(
        Hook(_SPLIT, _patch_split, (f"{_QUESTION}(vllm_config)", "split_decodes_and_prefills")),
        _builder(
            _ATTENTION,
            "AscendAttentionDCPMetadataBuilder",
            "_split_decodes_and_prefills",
            "common_attn_metadata",
        ),
        _builder(_MLA, "AscendMLAMetadataBuilder", "build", "..."),
        _builder(_SFA, "AscendSFADCPMetadataBuilder", "_build_with_metadata_view", "..."),
    ),
    side=Side.DECODE,
    active_if=lambda config: (
        activity.is_consumer(config) and config.parallel_config.decode_context_parallel_size > 1
    ),
)
