"""Keeps the schedules clear of what the stock runners get wrong, and no patch mends.

Hardly any of it needs a KV transfer, and most of it shows with one request alone. docs/limits.md lists
it for operators. Nothing here asks whether a patch is needed.
"""

from dataclasses import replace

from kv_patches.runtime import VLLM, release
from kv_patches.runtime.build import Build

_BUILD = Build.installed()
WHOLE_PROMPTS = {"token_budget": 160, "long_prefill_threshold": 0}


def before(version):
    return release(VLLM, f"<{version}").holds(_BUILD)


def sends_back(setup):
    """The recompute scheduler of a stable vllm-ascend returns requests to the proxy, and preempts none."""
    is_consumer = setup.transfer and setup.transfer["kv_role"] == "kv_consumer"
    return is_consumer and "recompute" in (setup.scheduler or "") and before("0.26")


def spare_blocks(setup):
    """vllm-ascend 0.23, and its balance scheduler later, ask for one more state than a hybrid model uses."""
    return setup.npu and setup.recurrent and (before("0.26") or "balance" in str(setup.additional_config))


def _loses_covered_images(setup):
    """The V1 runner gets no data for an image that counts as computed, and dies if it is preempted later."""
    return not (setup.uses_v2_runner or setup.transfer or before("0.29"))


def within(setup):
    v2, is_async = setup.uses_v2_runner, setup.async_scheduling
    if setup.npu and v2:
        setup = replace(setup, pooling=False, recurrent=False)
        if setup.pp > 1:
            setup, v2 = replace(setup, v2_runner=False), False
    if "batch_job" in (setup.scheduler or ""):  # It admits nothing to a hybrid model's small pool.
        setup = replace(setup, recurrent=False)
    if "recompute" in (setup.scheduler or "") and before("0.23"):  # Its padding reaches the model as -1.
        setup = replace(setup, draft_tokens=0)
    if sends_back(setup):  # The output processor takes an embedding for text then.
        setup = replace(setup, pooling=False)
    if setup.pooling or (setup.pp > 1 and (setup.npu or not (v2 and is_async) or before("0.30"))):
        setup = replace(setup, draft_tokens=0)
    if v2 and not is_async and not before("0.30"):
        setup = replace(setup, pp=min(setup.pp, 2))
    if is_async and any(setup.windows) and before("0.26"):
        setup = replace(setup, draft_tokens=0)
    if v2 and (before("0.21") or (setup.pp > 1 and before("0.28"))):
        setup = replace(setup, recurrent=False)
    if v2 and setup.recurrent and before("0.25"):  # The config refuses the Mamba cache mode `align`.
        setup = replace(setup, prefix_caching=False)
    # The drafter looks ahead into the next image, and a hybrid model's chunk must reach the end of a block.
    if setup.encoder_cache and (setup.draft_tokens or (setup.recurrent and setup.prefix_caching)):
        setup = replace(setup, encoder_cache=max(setup.encoder_cache, 16))
    if setup.encoder_cache and _loses_covered_images(setup):
        setup = replace(setup, prefix_caching=False)
    # The scheduler forgets the adapter of a request that waits for its output, or for the encoder.
    if setup.max_loras and (setup.encoder_cache or (setup.pp > 1 and (v2 or not is_async))):
        setup = replace(setup, max_loras=2)
    if v2 and setup.pooling and setup.pp > 1 and before("0.35"):
        setup = replace(setup, **WHOLE_PROMPTS)
    if setup.encoder_cache and setup.draft_tokens and before("0.24"):  # The drafter reads past the chunk.
        setup = replace(setup, draft_tokens=0)
    if v2 and before("0.25"):  # A cache reset does not free a request's place in the runner.
        setup = replace(setup, max_running=64)
    if setup.pp > 1 and is_async and not v2 and (setup.npu or before("0.23")):
        setup = replace(setup, **WHOLE_PROMPTS)
        if setup.recurrent and not setup.npu:  # Its prefix caching cuts a prompt into chunks too.
            setup = replace(setup, prefix_caching=False)
    if setup.npu and setup.pp > 1 and setup.recurrent and setup.prefix_caching:
        has_async_class = is_async and setup.scheduler
        setup = replace(setup, **{"prefix_caching" if has_async_class else "async_scheduling": False})
    if setup.recurrent and setup.draft_tokens:  # A step whose budget leaves a request no draft.
        setup = replace(setup, token_budget=160)
    return setup


def pause_within(pause, setup, jobs):
    cannot = {
        # The output processor takes an embedding for text, and lets a session go on.
        "abort": setup.pooling or any(job.later_chunks for job in jobs),
        # An early stage takes its token a fixed number of steps later, and a pause leaves out a step.
        "keep": setup.uses_v2_runner and setup.pp > 1 and not setup.async_scheduling,
    }
    return pause._replace(mode="wait") if cannot.get(pause.mode) else pause


def job_within(job, setup):
    v2, is_async = setup.uses_v2_runner, setup.async_scheduling
    if setup.draft_tokens:  # Its draws depend on which steps had drafts.
        job = replace(job, sampling=None)
    if (v2 and setup.max_running == 2) or sends_back(setup):
        job = replace(job, later_chunks=())
    if v2 and before("0.21"):
        job = replace(job, prompt_logprobs=False)
    if job.images and _loses_covered_images(setup):
        job = replace(job, later_chunks=())
    drafts_miss_the_grammar = setup.pp > 1 and setup.draft_tokens and before("0.35")
    if drafts_miss_the_grammar or (setup.pp > 2 and is_async and (not v2 or before("0.23"))):
        job = replace(job, grammar=False, reasons=False)
    if setup.recurrent and setup.prefix_caching and not setup.npu and (load := job.transfers.load):
        # The runner copies a state before the step's loads. None of vLLM's connectors is left to load so.
        job = replace(job, transfers=replace(job.transfers, load=replace(load, sync=False)))
    producers = ("kv_producer", "kv_both") if before("0.26") and not before("0.23") else ("kv_producer",)
    is_producer = setup.transfer and setup.transfer["kv_role"] in producers
    if setup.npu and setup.pp > 1 and is_async and is_producer:
        job = replace(job, later_chunks=(), max_tokens=job.max_tokens and 1)
    return job
