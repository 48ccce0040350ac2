"""`/v1/completions` without HTTP: the engine's own body, `ParentRequest` and output processor."""

import copy
import itertools
import json
from typing import Any

from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.v1 import engine as messages
from vllm.v1.engine.parallel_sampling import ParentRequest

from kv_patches.verify.harness.server import answers
from kv_patches.verify.harness.server.core import Server

Body = dict[str, Any]
_numbers = itertools.count()


class _LastOutput:
    output: Any = None

    def put(self, output: Any) -> None:
        self.output = output


class CompletionCall:
    """One call. Its prompts are lists of token ids."""

    def __init__(self, server: Server, body: Body, **fields: Any) -> None:
        """`fields` are an `EngineCoreRequest`'s, for what the input processor would have made."""
        self._server, self._body = server, CompletionRequest(**json.loads(json.dumps(body)))
        prompts = self._body.prompt
        self._prompts = [prompts] if isinstance(prompts[0], int) else prompts
        self._last = [_LastOutput() for _ in self._prompts]
        self.requests: list[Any] = []
        """The scheduler's."""
        for prompt, last in zip(self._prompts, self._last, strict=True):
            self._send(prompt, last, fields)

    def _send(self, prompt: list[int], last: _LastOutput, fields: dict[str, Any]) -> None:
        sampling, name = self._body.to_sampling_params(self._body.max_tokens), f"cmpl-{next(_numbers)}"
        sampling.temperature = 0  # The body must not say so beside an `n` above 1.
        unused = ("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")
        request = messages.EngineCoreRequest(
            request_id=name,
            external_req_id=name,
            prompt_token_ids=list(prompt),
            sampling_params=sampling,
            arrival_time=float(next(_numbers)),
            **dict.fromkeys(unused) | fields,
        )
        parent = ParentRequest(request) if sampling.n > 1 else None
        for index in range(sampling.n):
            sample = copy.copy(request)
            if parent:
                sample.request_id, sample.sampling_params = parent.get_child_info(index)
            self.requests.append(self._server.submit(sample, last, parent, index))

    def abort(self) -> None:
        for request in self.requests:
            self._server.abort(request.request_id)

    @property
    def done(self) -> bool:
        return all(last.output and last.output.finished for last in self._last)

    @property
    def hand_off(self) -> Any:
        """The `kv_transfer_params` of the answer, which are those of its first prompt."""
        return json.loads(json.dumps(self._last[0].output.kv_transfer_params))

    @property
    def outcome(self) -> str:
        """One of "right", "wrong", "error" and "hangs"."""
        if not self.done:
            return "hangs"
        found = set()
        for prompt, last in zip(self._prompts, self._last, strict=True):
            alone = answers.answer(prompt, self._body.max_tokens, self._body.stop_token_ids or ())
            scored = 0 if self._body.prompt_logprobs is None else len(prompt)
            for choice in last.output.outputs:
                is_right = (
                    list(choice.token_ids) == alone and len(last.output.prompt_logprobs or ()) == scored
                )
                found.add("error" if choice.finish_reason == "error" else "right" if is_right else "wrong")
        return min(found, key=["wrong", "error", "right"].index)
