"""What the check of a hand-off wraps. Each connector's adapter places these rows."""

from collections.abc import Callable, Sequence
from typing import Any

from kv_patches.engine import addresses, children
from kv_patches.engine.targets import ENGINE_CORE, OUTPUT_PROCESSOR, SCHEDULER
from kv_patches.runtime import Patch, Row, Sign, Target, connectors, members
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.adapter import step_rows
from kv_patches.scheduler.releases import WINDOW_SEAMS
from kv_patches.transfer import releases
from kv_patches.transfer.handoff import api_server, block_copies, gate, layouts, placement, prompts, samples
from kv_patches.transfer.handoff.block_copies import BlockCopier
from kv_patches.transfer.handoff.gate import Gate

_BODY = Target("vllm.entrypoints.openai.completion.protocol:CompletionRequest")
_OUTPUT_STATE = Target("vllm.v1.engine.output_processor:RequestState")
_DP_CLIENT = Target("vllm.v1.engine.core_client:DPLBAsyncMPClient")


def prompt_rows(*patches: Patch | str) -> tuple[Row, ...]:
    """Declares what `prompts` reads."""
    later = releases.FIRST_RELEASES.items()
    return (
        SCHEDULER.used(*patches, uses=prompts.SEAMS),
        *(SCHEDULER.used(*patches, uses=[seam], when=when) for seam, when in later),
    )


def _api_server_rows(names: Sequence[str], *patches: Patch | str) -> tuple[Row, ...]:
    make_output = (
        "make_request_output(new_token_ids, pooling_output, finish_reason, stop_reason, "
        "kv_transfer_params, ...)"
    )
    of_samples = (
        "parent_req",
        "vllm.sampling_params:SamplingParams.extra_args",
        *members("vllm.v1.engine.parallel_sampling:ParentRequest", "n", "sampling_params"),
        *members("vllm.outputs:RequestOutput", "add(next_output, aggregate)", "finished"),
    )
    of_placement = (
        "core_engines",
        "vllm_config",
        *members("vllm.v1.engine:EngineCoreRequest", "external_req_id", "data_parallel_rank"),
    )
    return (
        _BODY.wrap(
            "to_sampling_params(...)", api_server.note_list, *patches, uses=("prompt", "prompt_embeds")
        ),
        OUTPUT_PROCESSOR.wrap(
            "add_request(request, prompt, parent_req, request_index, ...)", api_server.note_sample, *patches
        ),
        _OUTPUT_STATE.each(
            make_output,
            api_server.AnswerOfSamples.make_output,
            *patches,
            rule=api_server.answer_of,
            only_if=api_server.is_sample,
            uses=of_samples,
        ),
        _DP_CLIENT.imported(lambda _: placement.CHECKED.update(names), *patches),
        _DP_CLIENT.wrap("get_core_engine_for_request(request)", placement.place, *patches, uses=of_placement),
    )


def _engine_core_rows(*patches: Patch | str) -> tuple[Row, ...]:
    finish, of_core = (
        "finish_requests(request_ids, finished_status)",
        ("model_executor", "scheduler", "vllm_config"),
    )
    return (
        SCHEDULER.built(gate.note_groups, *patches, uses=WINDOW_SEAMS),
        Target(addresses.REQUEST).built(gate.drop_other_types, *patches),
        SCHEDULER.each(
            "add_request(request)", gate.admit, *patches, only_if=gate.gates_of, uses=children.CHILDREN_SEAMS
        ),
        SCHEDULER.each(
            finish, samples.Sharing.finish_requests, *patches, rule=gate.sharing_of, uses=samples.SEAMS
        ),
        ENGINE_CORE.built(gate.share_only_if_workers_copy, *patches, uses=of_core),
        *step_rows(*patches),
        *prompt_rows(*patches),
    )


def gate_rows(
    connector: Target, rule: Callable[[Any], Gate | None], *patches: Patch | str, uses: Sequence[str] = ()
) -> tuple[Row, ...]:
    """Puts the gate that `rule` makes in front of each connector of that class that a scheduler builds."""

    def gated(seam: str, method: Callable[..., object], when: Sign = ALWAYS) -> Row:
        return connector.each(seam, method, *patches, rule=rule, only_if=gate.is_gated, when=when)

    def copying(seam: str, method: Callable[..., object], when: Sign = ALWAYS) -> Row:
        return connector.each(seam, method, *patches, rule=block_copies.copier_of, when=when)

    known = connectors.owning(connector.address)
    return (
        connector.used(*patches, uses=("connector_scheduler", *block_copies.SEAMS, *layouts.SEAMS, *uses)),
        gated("on_new_request(request)", Gate.on_new_request, releases.HEARS_OF_ARRIVALS),
        gated("get_num_new_matched_tokens(request, num_computed_tokens)", Gate.match),
        gated(releases.ON_ALLOC, Gate.on_alloc),
        gated("request_finished(request, block_ids)", Gate.on_finish),
        gated(releases.FINISH_GROUPS, Gate.on_finish, releases.defines_groups(connector)),
        connector.wrap(
            "__init__(vllm_config, role, kv_cache_config)", block_copies.keep_cache_config, *patches
        ),
        copying("register_kv_caches(kv_caches)", BlockCopier.note_caches),
        copying(
            "register_cross_layers_kv_cache(kv_cache, ...)",
            BlockCopier.note_only_cache,
            releases.TAKES_ONE_CACHE,
        ),
        copying("bind_connector_metadata(connector_metadata)", BlockCopier.start_step),
        *_engine_core_rows(*patches),
        *_api_server_rows(known.names if known else (), *patches),
    )
