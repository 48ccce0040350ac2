"""Symptom: a request that was preempted comes back without its prompt logprobs.

Cause: the V1 model runner sends them once, with the first token. If that output is dropped as
stale, they go with it.

Rule: prompt logprobs that reached no client travel with the request's next token.
"""

from typing import Any
from weakref import WeakKeyDictionary

from kv_patches.runtime import VLLM, Patch
from kv_patches.scheduler import upstream
from kv_patches.scheduler.attach import on_every_scheduler, wrap

_FIELDS = ("prompt_logprobs_dict", "prompt_token_id_logprobs_dict")


class PromptLogprobs:
    SEAMS = (
        "Scheduler.update_from_output(scheduler_output, model_runner_output)",
        "Scheduler.requests",
        "vllm.v1.outputs:ModelRunnerOutput.prompt_logprobs_dict",
        "vllm.v1.outputs:ModelRunnerOutput.sampled_token_ids",
        "vllm.v1.outputs:ModelRunnerOutput.req_ids",
    )

    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.outputs import ModelRunnerOutput

        self._scheduler = scheduler
        self._fields = [name for name in _FIELDS if name in ModelRunnerOutput.__dataclass_fields__]
        self._undelivered: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        wrap(scheduler, "update_from_output", self._update)

    def _update(
        self, update: Any, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._undelivered:
            self._offer(model_runner_output)
        results = update(scheduler_output, model_runner_output, *args, **kwargs)
        for name in self._fields:
            if sent := getattr(model_runner_output, name):
                self._hold_back(name, sent, results)
        return results

    def _offer(self, output: Any) -> None:
        sampled = dict(zip(output.req_ids, output.sampled_token_ids or (), strict=False))
        for request in list(self._undelivered):
            if sampled.get(request.request_id):
                for name, logprobs in self._undelivered.pop(request).items():
                    # The V2 runner computes them again, and its own are as good.
                    setattr(output, name, {request.request_id: logprobs, **getattr(output, name)})

    def _hold_back(self, name: str, sent: dict[str, Any], results: dict[int, Any]) -> None:
        answered = {output.request_id for result in results.values() for output in result.outputs}
        for request_id, logprobs in sent.items():
            request = self._scheduler.requests.get(request_id)
            if request_id not in answered and request is not None and logprobs is not None:
                self._undelivered.setdefault(request, {})[name] = logprobs


PATCH = Patch(
    name="scheduler.prompt-logprobs",
    symptom="A request that was preempted on a prefill server comes back without its prompt logprobs",
    upstream=(upstream.KV_DELIVERY_FIX,),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.27"),
    not_needed={
        "the patches that drop stale output on this build carry them over": ~upstream.TRACKS_STALE_OUTPUT
    },
    hooks=(on_every_scheduler(PromptLogprobs, *PromptLogprobs.SEAMS),),
)
