"""Runs vllm-ascend's DCP manager and metadata builders as far as their split into decodes and prefills.

What they do after it needs an NPU. No current-config context is open, as in a server's step.
"""

import contextvars
import importlib
import importlib.util
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import vllm_ascend.ops  # noqa: F401  (The attention modules are in an import cycle with it.)
from vllm.config import KVTransferConfig
from vllm_ascend import utils
from vllm_ascend.attention import mla_v1
from vllm_ascend.attention.context_parallel import sfa_cp

_ATTENTION = "vllm_ascend.attention.context_parallel.attention_cp"

BUILDERS = {
    "MLA": (mla_v1, "AscendMLAMetadataBuilder", "build"),
    "SFA": (sfa_cp, "AscendSFADCPMetadataBuilder", "_build_with_metadata_view"),
}
# The newest releases have no DCP builder for plain attention.
if importlib.util.find_spec(_ATTENTION):
    _attention = importlib.import_module(_ATTENTION)
    BUILDERS["attention"] = (_attention, "AscendAttentionDCPMetadataBuilder", "_split_decodes_and_prefills")
    if hasattr(_attention, "AscendAttentionCPMetadataBuilder"):  # The stable releases' also serve PCP.
        BUILDERS["attention"] = (_attention, "AscendAttentionCPMetadataBuilder", "build")
        BUILDERS["SFA"] = (sfa_cp, "AscendSFACPMetadataBuilder", "build")


class _Split(Exception):
    """Stops a builder, with the number of decodes that it found."""


class Chunk(NamedTuple):
    """The part of a prompt that a step computes."""

    start: int
    tokens: int
    prompt_tokens: int


LAST_TOKEN, WHOLE_PROMPT, ONE_OF_MANY, LONG = Chunk(8, 1, 9), Chunk(0, 1, 1), Chunk(4, 1, 9), Chunk(4, 5, 9)


class DecodeCounts(NamedTuple):
    runner: int | None
    """None on a release whose runner does not count them."""
    builder: int


def count_decodes(
    name: str, chunks: list[Chunk], role: str = "kv_consumer", recompute: bool = True
) -> DecodeCounts:
    """How many of a step's chunks the runner and then the builder take for decodes."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(use_mla=name != "attention"),
        kv_transfer_config=KVTransferConfig(kv_connector="MooncakeConnectorV1", kv_role=role),
        parallel_config=SimpleNamespace(decode_context_parallel_size=2, prefill_context_parallel_size=1),
    )
    settings = SimpleNamespace(
        vllm_config=config,
        scheduler_config=SimpleNamespace(recompute_scheduler_enable=recompute),
        recompute_scheduler_enable=recompute,
    )
    step = contextvars.copy_context()
    with mock.patch.object(utils, "get_ascend_config", lambda: settings):
        runner = step.run(_count_in_runner, name, config, chunks)
        return DecodeCounts(
            runner, step.run(_count_in_builder, name, config, [each.tokens for each in chunks])
        )


def _count_in_runner(name: str, config: object, chunks: list[Chunk]) -> int | None:
    for kind in ("dcp", "pcp"):
        if importlib.util.find_spec(module := f"vllm_ascend.worker.{kind}_utils"):
            manager_class = getattr(importlib.import_module(module), f"{kind.upper()}Manager", None)
            if manager_class and hasattr(manager_class, "classify_decode_request_mask"):
                manager = object.__new__(manager_class)
                manager.vllm_config, manager.use_sparse, manager.decode_threshold = config, name == "SFA", 1
                has_scheduler = utils.is_pd_decode_recompute_scheduler_enabled(config)
                manager.pd_decode_recompute_scheduler_enabled = has_scheduler
                starts, tokens, prompt_tokens = np.array(chunks).T
                return int(manager.classify_decode_request_mask(tokens, starts, prompt_tokens, 1).sum())
    return None


def _count_in_builder(name: str, config: object, query_lens: list[int]) -> int:
    module, class_name, method = BUILDERS[name]
    builder = mock.MagicMock(
        __class__=getattr(module, class_name),
        vllm_config=config,
        decode_threshold=1,
        flashmla_state=None,
        dcp_enabled=True,
        use_dcp=True,
        pcp_enabled=False,
        use_pcp=False,
    )
    batch = mock.MagicMock(
        num_reqs=len(query_lens),
        num_actual_tokens=sum(query_lens),
        max_query_len=max(query_lens),
        query_start_loc_cpu=torch.tensor([0, *query_lens]).cumsum(0),
        is_prefilling=torch.ones(len(query_lens), dtype=torch.bool),
        context_parallel_metadata=SimpleNamespace(query_lens_cpu=None, max_query_len=0),
        prefill_context_parallel_metadata=SimpleNamespace(
            query_lens_pcp_full_cpu=None, max_query_len_pcp_full=0
        ),
    )
    split = module.split_decodes_and_prefills

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Split(split(*args, **kwargs)[0])

    def plain_metadata() -> Any:
        return mock.MagicMock(__class__=sfa_cp.AscendSFADCPMetadata)

    arguments = (0, batch) if method == "build" else (batch, plain_metadata) if name == "SFA" else (batch,)
    with (
        # A builder that derives from another lets that one build first.
        mock.patch.object(sfa_cp.AscendSFAMetadataBuilder, "build"),
        mock.patch.object(module, "split_decodes_and_prefills", stop),
    ):
        try:
            getattr(getattr(module, class_name), method)(builder, *arguments)
        except _Split as found:
            return found.args[0]
    raise AssertionError(f"{class_name}.{method} did not split the batch")
