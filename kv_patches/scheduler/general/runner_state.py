"""Symptom: a server with PP hangs after a preemption. With draft tokens, a request that sat out a
step gets wrong tokens or "grammar rejected tokens", or a token id of -1 kills the engine. On the V1 runner, a
request whose output was dropped loses its seed's tokens, and one whose load failed can lack an image.

Cause: the model runners keep state of their own for each request, and count on its being in every
step. The V1 runner's early PP stages never forget the tokens of a dropped output, so they take the
request for unfinished and skip the last stage's broadcast. Drafts, and the count of those accepted
that picks a hybrid model's state, last from one step to the next alone.

Rules:
1. With PP, a request that resumes with no output reaches the V1 runner as a new one.
2. A request that sits out a step goes on without drafts. If a hybrid model's state depends on how many
   it last accepted, it starts again.
3. With more than two PP stages, it goes on only when its last token has reached the scheduler, since
   the V1 runner has forgotten that token. So does a request that has just resumed, with any PP:
   vllm-ascend makes each request wait for its token, and takes a dropped output for that token.
4. A prefill that sits out a step keeps its prompt logprobs, as `partial_logprobs.py` says.
5. A seeded request gets back the draws of a dropped output, as `dropped_samples.py` says.
6. The V1 runner has the data of every image that it may have to encode, as `covered_media.py` says.
"""

from kv_patches.engine.addresses import OUTPUT, REQUEST
from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.engine.releases import HAS_V1_RUNNER
from kv_patches.runtime import VLLM, Intervention, defines, members
from kv_patches.scheduler import releases, waiting
from kv_patches.scheduler.general import covered_media, skipped_adapters
from kv_patches.scheduler.rules import rule

SAT_OUT = Intervention("drafts_withdrawn", "Requests that sat out a step, and so lost their draft tokens")

_LISTS = ("req_ids", "new_token_ids", "new_block_ids", "num_computed_tokens", "num_output_tokens")
SEAMS = (
    *waiting.Restarts.SEAMS,
    *waiting.SKIPPING_SEAMS,
    *skipped_adapters.SEAMS,
    *releases.COUNTER_SEAMS,
    *covered_media.SEAMS,
    "vllm.config.model:ModelConfig.is_hybrid",
    f"{OUTPUT}:SchedulerOutput.scheduled_spec_decode_tokens",
    f"{OUTPUT}:NewRequestData.from_request(request, block_ids, ...)",
    f"{OUTPUT}:CachedRequestData.req_ids",
    *members(REQUEST, "spec_token_ids", "use_structured_output"),
)
V1_SEAMS = (
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._update_streaming_request",
    *members(f"{OUTPUT}:CachedRequestData", *_LISTS, "all_token_ids"),
)


def resume_as_new(scheduler: Scheduler, batch: SchedulerOutput) -> None:
    """Sends resumed requests with no output to the runner as new ones. The connector saw them resume."""
    from vllm.v1.core.sched.output import NewRequestData

    cached = batch.scheduled_cached_reqs
    for request_id in sorted(cached.resumed_req_ids):
        index = cached.req_ids.index(request_id)
        request = scheduler.requests[request_id]
        if not (cached.num_output_tokens[index] or _has_media_in_shared_memory(request)):
            new = NewRequestData.from_request(request, cached.new_block_ids[index])
            # The request already counts this step's tokens as computed. From 0.29 that would strip the
            # data of the images among them, and the runner keeps what it gets here in place of its own.
            new.mm_features = request.mm_features
            new.num_computed_tokens = cached.num_computed_tokens[index]
            batch.scheduled_new_reqs.append(new)
            cached.resumed_req_ids.remove(request_id)
            cached.all_token_ids.pop(request_id, None)
            for name in _LISTS:
                del vars(cached)[name][index : index + 1]


def _has_media_in_shared_memory(request: Request) -> bool:
    """Whether an input is in shared memory. A worker reads that once, so it cannot be sent again."""
    return any(feature.data and "address" in feature.data for feature in request.mm_features)


class SatOut:
    """Looks after the running requests that a step leaves out, of which the runner loses track."""

    def __init__(self, scheduler: Scheduler, restarts: waiting.Restarts) -> None:
        self.awaiting_tokens: set[Request] = set()
        self._scheduler, self._restarts, config = scheduler, restarts, scheduler.vllm_config
        self._is_v1 = releases.uses_v1_runner(scheduler)
        self._is_async = config.scheduler_config.async_scheduling
        self._is_hybrid = config.model_config.is_hybrid
        self._stages = config.parallel_config.pipeline_parallel_size
        self._previous: SchedulerOutput | None = None

    def after_pass(self, batch: SchedulerOutput) -> None:
        scheduler, previous = self._scheduler, self._previous
        self._previous = batch if scheduler.running else None
        if previous is None or len(batch.num_scheduled_tokens) >= len(scheduler.running):
            return
        for request_id in previous.num_scheduled_tokens.keys() - batch.num_scheduled_tokens.keys():
            request = scheduler.requests.get(request_id)
            if request is None or request.status.name != "RUNNING" or not self._runner_forgets(request):
                continue
            if self._stages > 1:
                if self._stages > 2 and not request.spec_token_ids:
                    self.awaiting_tokens.add(request)
            elif self._is_hybrid and request_id in previous.scheduled_spec_decode_tokens:
                SAT_OUT.record("request %r sat out a step, and starts again", request_id)
                self._restarts.pending.add(request)
            elif self._is_async and request.spec_token_ids:
                SAT_OUT.record("request %r sat out a step", request_id)
                request.spec_token_ids = []

    def after_resuming(self, batch: SchedulerOutput) -> None:
        resumed = batch.scheduled_cached_reqs.resumed_req_ids
        self.awaiting_tokens.update(self._scheduler.requests[request_id] for request_id in resumed)

    def _runner_forgets(self, request: Request) -> bool:
        """Whether the runner loses the drafts of a request that sits out. V2 does so only for a grammar."""
        goes_on = request.num_output_tokens + bool(request.num_output_placeholders) < request.max_tokens
        return goes_on and (self._is_v1 or (self._is_async and request.use_structured_output))

    def still_awaiting_tokens(self) -> set[Request]:
        waiting_for = (r for r in self.awaiting_tokens if r.status.name == "RUNNING")
        self.awaiting_tokens = {request for request in waiting_for if request.num_output_placeholders}
        return self.awaiting_tokens


PATCH = rule(
    name="scheduler.runner-state",
    symptom="With PP or draft tokens, a request that is preempted or sits out a step hangs or goes wrong",
    upstream=(releases.STALE_OUTPUT_FIX, releases.KV_DELIVERY_FIX),
    tested=VLLM.tested(">=0.18,<0.35"),
    not_needed={
        "this build has only the V2 runner, and fetches its drafts for every grammar": ~HAS_V1_RUNNER
        & defines(f"{OUTPUT}:SchedulerOutput.has_structured_output_spec_decode")
    },
    # A request that starts again looks up the prefix cache, where stock would have gone on.
    needs=("scheduler.hybrid-hits",),
    messages=("Unexpected: grammar rejected tokens",),
    cause="A request with draft tokens sat out a step, and the runner went on with drafts that it had lost",
)
