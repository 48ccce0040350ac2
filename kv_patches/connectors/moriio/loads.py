"""Has `MoRIIOConnector` offer only the KV that it will load.

Symptom: a decode server answers a preempted request, or one with no hand-off, from blocks that nothing has
written. In write mode the request hangs, or the engine dies. Reads can also bring another request's KV.

Cause: the connector offers the whole prompt of every request, and loads only under `do_remote_prefill`.

Rules:
1. Only a request that has yet to load its hand-off gets an offer, as from vLLM 0.33.
2. Up to 0.26 the workers read DP rank 0, whichever rank has prefilled. Another rank's hand-off is computed.
3. Up to 0.29 a read needs as many blocks on both servers. With more on the prefill server, the connector
   takes their ids for its own, and with fewer it asserts. So both lists are cut to the prompt's blocks.
4. Up to 0.23 write mode takes each new request for a hand-off. It is not shown one that has none.
"""

import copy
from itertools import compress
from typing import Any

from kv_patches.connectors.moriio import releases
from kv_patches.engine.addresses import links
from kv_patches.engine.protocols import Request
from kv_patches.runtime import VLLM, Inner, Message, Patch, Side
from kv_patches.transfer.handoff.admissions import note_unusable
from kv_patches.transfer.handoff.api_server import params_of
from kv_patches.transfer.handoff.check import BLOCKS, LOAD
from kv_patches.transfer.handoff.gate import NEEDS, Match


def _hand_off(request: Request) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) and params.get(LOAD) else {}


def _refuse(request: Request, mistake: str) -> None:
    """The prefill server frees its blocks at its timeout."""
    request.kv_transfer_params[LOAD] = False
    note_unusable(request, mistake)


def is_reader(half: Any) -> bool:
    return bool(half.mode.name == "READ" and not half.is_producer)


def offer_only_hand_offs(inner: Inner[Match], half: object, request: Request) -> Match:
    offer = inner(request)
    return offer if _hand_off(request) else (0, False)


def refuse_other_dp_ranks(inner: Inner[Match], half: object, request: Request) -> Match:
    if (rank := _hand_off(request).get("remote_dp_rank")) not in (None, 0, "0"):
        _refuse(request, f"MoRIIO reads only DP rank 0 before vLLM 0.27, and the KV is on rank {rank!r:.20}")
    return inner(request)


def _prompts_blocks(half: Any, request: Request) -> int:
    span = half.block_size * half.vllm_config.parallel_config.decode_context_parallel_size
    return int(-(-request.num_prompt_tokens // span))


def refuse_short_hand_offs(inner: Inner[Match], half: object, request: Request) -> Match:
    params, count = _hand_off(request), _prompts_blocks(half, request)
    if params and not (isinstance(params.get(BLOCKS), list) and len(params[BLOCKS]) >= count):
        _refuse(request, f"the hand-off does not have the {count} blocks of this prompt")
    return inner(request)


def pair_prompts_blocks(inner: Inner[None], half: object, request: Request, blocks: Any) -> None:
    if params := _hand_off(request):
        count = min(_prompts_blocks(half, request), len(blocks.blocks[0]))
        params[BLOCKS], blocks = (
            params[BLOCKS][:count],
            type(blocks)(tuple(each[:count] for each in blocks.blocks)),
        )
    inner(request, blocks)


def hide_plain_requests(inner: Inner[object], half: object, scheduler_output: Any) -> object:
    new = scheduler_output.scheduled_new_reqs
    if not all(handed := [isinstance(params_of(each.sampling_params), dict) for each in new]):
        scheduler_output = copy.copy(scheduler_output)
        scheduler_output.scheduled_new_reqs = list(compress(new, handed))
    return inner(scheduler_output)


PATCH = Patch(
    name="worker.moriio-loads",
    symptom="With MoRIIO, a preempted or plain request on a decode server gets wrong tokens, or kills it",
    upstream=links("issues", 46106),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.33"),
    not_needed={"its MoRIIOConnector offers KV only for a hand-off": releases.OFFERS_ONLY_HAND_OFFS},
    needs=NEEDS,
    connector="MoRIIOConnector",
    messages=(
        Message("assert num_external_computed_tokens > 0", is_common=True),
        "assert len(local_block_ids) <= len(remote_block_ids)",
    ),
    cause="The connector offered KV that it could not load",
    side=Side.DECODE,
    active_if=lambda config: config.kv_transfer_config.is_kv_consumer,
)
