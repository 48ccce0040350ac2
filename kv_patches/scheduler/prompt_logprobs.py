"""Symptom: a request that was preempted comes back without its prompt logprobs.

Cause: the V1 model runner sends them once, with the first token. If that output is dropped as
stale, they go with it.

Rule: prompt logprobs that reached no client travel with the request's next token.
"""

from kv_patches.runtime import VLLM, Patch
from kv_patches.scheduler import releases, waiting
from kv_patches.scheduler.attach import Rule, enables
from kv_patches.scheduler.flight import Fate
from kv_patches.scheduler.protocols import ModelRunnerOutput, OutputsByClient, Request, Scheduler

SEAMS = (
    *waiting.FLIGHT_SEAMS,
    "vllm.v1.outputs:ModelRunnerOutput.prompt_logprobs_dict",
    "vllm.v1.outputs:ModelRunnerOutput.sampled_token_ids",
    "vllm.v1.outputs:ModelRunnerOutput.req_ids",
)


class PromptLogprobs:
    def __init__(self, scheduler: Scheduler) -> None:
        self.undelivered: dict[Request, dict[str, object]] = {}
        """By request and field of the runner's output."""
        self._scheduler = scheduler
        self._fields = releases.prompt_logprobs_fields()

    def add_undelivered(self, output: ModelRunnerOutput) -> None:
        sampled = dict(zip(output.req_ids, output.sampled_token_ids or (), strict=False))
        for request in list(self.undelivered):
            if request.is_finished():
                del self.undelivered[request]
            elif sampled.get(request.request_id):
                for name, logprobs in self.undelivered.pop(request).items():
                    # The V2 runner computes them again, and its own are as good.
                    setattr(output, name, {request.request_id: logprobs, **getattr(output, name)})

    def hold_back_undelivered(
        self, output: ModelRunnerOutput, results: OutputsByClient, fates: dict[str, Fate]
    ) -> None:
        for name in self._fields:
            if not (sent := getattr(output, name)):
                continue
            answered = {each.request_id for result in results.values() for each in result.outputs}
            for request_id in sent.keys() - answered:
                request = self._scheduler.requests.get(request_id)
                # An orphan's logprobs are those of the request that had the id before.
                if request and sent[request_id] is not None and fates.get(request_id) is not Fate.ORPHAN:
                    self.undelivered.setdefault(request, {})[name] = sent[request_id]


PATCH = Patch(
    name="scheduler.prompt-logprobs",
    symptom="A request that was preempted on a prefill server comes back without its prompt logprobs",
    upstream=(releases.KV_DELIVERY_FIX,),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.27"),
    not_needed={
        "the patches that drop stale output on this build carry them over": ~releases.TRACKS_STALE_OUTPUT
    },
    hooks=(enables(Rule.PROMPT_LOGPROBS, seams=SEAMS), *releases.PROMPT_LOGPROBS_HOOKS),
)
