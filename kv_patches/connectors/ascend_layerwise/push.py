"""The same rules for `MooncakePushConnector`, which is `MooncakeConnectorV2` with `use_layerwise` from 0.35.

1. Its hand-off is checked as in `parameters`. The connector's own notice of an abort tells the decode server.
2. A preemption frees blocks that earlier steps' writes still read. So a step with one waits for those writes.
3. A decode server frees a load's blocks after `VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT`, and a prefill rank stops
   writing as long after the first step. So the rank's time starts at the request's arrival, and ends earlier.
"""

import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from kv_patches.connectors.ascend_layerwise import heartbeats
from kv_patches.connectors.ascend_layerwise.decode_legs import FIRST
from kv_patches.connectors.ascend_mooncake import params
from kv_patches.engine.added_fields import PREEMPTS, SAMPLE, SECONDS_USED
from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.runtime import Inner, state_of, wrap
from kv_patches.transfer import ascend_timeouts
from kv_patches.transfer.handoff import check, fields, fingerprint, gate
from kv_patches.transfer.handoff.fields import COUNT, TEXT, Params

_RANK = COUNT, COUNT, COUNT, TEXT
_TO_TELL = "remote_request_id", "remote_engine_id", "remote_worker_addresses"
_HIT, _WANTED = "remote_num_computed_tokens", "remote_num_external_tokens"


def _is_rank(entry: Any) -> bool:
    is_list = isinstance(entry, list | tuple) and len(entry) == len(_RANK)
    return is_list and all(kind.accepts(part) for kind, part in zip(_RANK, entry, strict=True))


_RANKS = fields.list_of(fields.FieldType("a rank and its address", _is_rank))
FIELDS = {
    **params.REQUIRED,
    check.BLOCKS: fields.list_of(fields.list_of(COUNT)),
    _HIT: COUNT,
    _WANTED: COUNT,
    "remote_worker_addresses": _RANKS._replace(accepts=lambda ranks: ranks and _RANKS.accepts(ranks)),
    fingerprint.FIELD: fingerprint.TYPE,
}


def _unserved(request: object) -> Params:
    """Where the decode ranks are that wait for a request which is refused here."""
    return {}


class LayerPushGate(gate.Gate):
    def __init__(self, connector: Any) -> None:
        self._half = connector.connector_scheduler
        role = self._half.vllm_config.kv_transfer_config.kv_role
        terms = check.Terms(
            check.Pairing.BY_CALLBACK,
            role,
            loads=role == "kv_consumer",
            hands_off=role != "kv_consumer",
            load_fields={"metaserver": TEXT},
            hand_off_fields=FIELDS,
            virtual_fields={},
        )
        super().__init__(connector, terms)

    def decide(self, request: Request, params: Params) -> check.Decision:
        decision, length = super().decide(request, params), request.num_prompt_tokens
        # The samples share the name of their load, and so would share one state in the workers.
        decision.hands_off &= not params.get(SAMPLE)
        if decision.hands_off and params[_WANTED]:
            end, needed = params[_HIT] + params[_WANTED], params.get(fingerprint.FIELD)
            if end > length or (end < length - 1 and not self._half.need_truncate):
                decision.mistake = f"the hand-off is for {end} tokens, and this prompt has {length}"
            elif needed:
                decision.mistake = fingerprint.mismatch(
                    fingerprint.offered(self.prompt(request), end), needed
                )
            if decision.mistake:
                decision.hands_off = False
                state_of(request, _unserved).update({name: params[name] for name in _TO_TELL})
        return decision

    def on_alloc(
        self, inner: Inner[None], request: Request, blocks: object, num_external_tokens: int
    ) -> None:
        def submit(post: Inner[None], request_id: str, url: str, message: Params) -> None:
            if check.readers(request.kv_transfer_params) > 1:
                message["request_id"] = message["request_id"].removeprefix(FIRST)
            message[fingerprint.FIELD] = fingerprint.needed(
                self.prompt(request), message[_HIT] + message[_WANTED]
            )
            post(request_id, url, message)

        if not (request.kv_transfer_params and self._half.metaserver_client):
            return super().on_alloc(inner, request, blocks, num_external_tokens)
        with wrap(self._half.metaserver_client, "submit", submit):
            return super().on_alloc(inner, request, blocks, num_external_tokens)

    def finish(
        self, inner: gate.Finisher, request: Request, blocks: Sequence[Any], hands_off: bool
    ) -> gate.Finish:
        if ranks := state_of(request, _unserved):
            self._half._reqs_aborted[request.request_id] = ranks
        return super().finish(inner, request, blocks, hands_off)


class PushedSteps:
    """Tells the prefill ranks of each step's preemptions, and of how long each request has waited."""

    def __init__(self, connector: object, scheduler: Scheduler) -> None:
        self._requests: dict[str, Any] = scheduler.requests

    def build(self, inner: Inner[Any], scheduler_output: SchedulerOutput) -> object:
        step = inner(scheduler_output)
        if scheduler_output.preempted_req_ids:
            setattr(step, PREEMPTS, True)
        for request_id, chunk in step.push_send_requests.items():
            last_write = min(ascend_timeouts.longest_transfer_s(), heartbeats.timeout() / 4)
            vars(chunk)[SECONDS_USED] = time.time() - self._requests[request_id].arrival_time + last_write
        return step


def end_writes(inner: Inner[None], connector: Any, kv_connector_metadata: object) -> None:
    worker = connector.connector_worker
    while getattr(kv_connector_metadata, PREEMPTS, False) and worker._pending_sends:
        futures.wait([write for _, write in worker._pending_sends])
        worker._process_sending_requests(finish_step=True)
    inner(kv_connector_metadata)


def start_request(inner: Inner[None], worker: Any, state: Any, request: object) -> None:
    used = getattr(request, SECONDS_USED, 0)
    state.start_time -= used
    if used > heartbeats.timeout():
        state.error = "kv-patches: the decode server may have freed this request's blocks"
    inner(state, request)
