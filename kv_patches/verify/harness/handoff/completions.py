"""`/v1/completions` without HTTP: the engine's own body, `ParentRequest`, output processor and collector."""

import asyncio
import copy
import itertools
import json
from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.v1 import engine as messages
from vllm.v1.engine.output_processor import RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest

from kv_patches.verify.harness.server import answers
from kv_patches.verify.harness.server.core import Server

Body = dict[str, Any]
_numbers = itertools.count()


class _PromptOutputs:
    """The outputs of one prompt. Those that come between two reads are merged, as in a server."""

    def __init__(self, prompt: list[int], kind: Any, name: str) -> None:
        self.prompt, self.collector = prompt, RequestOutputCollector(kind, name)
        self.outputs: list[Any] = []
        self.tokens: dict[int, list[int]] = {}
        self.endings: dict[int, Any] = {}
        """Each sample's last `CompletionOutput`."""

    def read(self) -> bool:
        """Whether it has ended."""
        if output := self.collector.get_nowait():
            self.outputs.append(output)
            for choice in output.outputs:
                before = self.tokens.get(choice.index, []) if self.collector.aggregate else []
                self.tokens[choice.index] = [*before, *choice.token_ids]
                self.endings[choice.index] = choice
        return bool(self.outputs and self.outputs[-1].finished)


class CompletionCall:
    """One call. Its prompts are lists of token ids."""

    def __init__(
        self,
        server: Server,
        body: Body,
        request_header: str | None = None,
        output_kind: Any = None,
        **fields: Any,
    ) -> None:
        """`request_header` is X-Request-Id, and `output_kind` is for a front end that chooses its own.

        `fields` are an `EngineCoreRequest`'s, for what the input processor would have made.
        """
        self._server, self._rank = server, fields.get("data_parallel_rank")
        self._body = CompletionRequest(**json.loads(json.dumps(body)))
        prompts, name = self._body.prompt, f"cmpl-{request_header or next(_numbers)}"
        self.streams: list[_PromptOutputs] = []
        self.requests: list[Any] = []
        """The scheduler's."""
        for index, prompt in enumerate([prompts] if isinstance(prompts[0], int) else prompts):
            self._send(f"{name}-{index}", prompt, output_kind, fields)

    def _send(self, name: str, prompt: list[int], output_kind: Any, fields: dict[str, Any]) -> None:
        sampling = self._body.to_sampling_params(self._body.max_tokens)
        sampling.temperature = 0  # The body must not say so beside an `n` above 1.
        if output_kind is not None:
            sampling.output_kind = output_kind
        unused = ("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")
        request = messages.EngineCoreRequest(
            request_id=f"{name}-{next(_numbers):08x}",
            external_req_id=name,
            prompt_token_ids=list(prompt),
            sampling_params=sampling,
            arrival_time=float(next(_numbers)),
            **dict.fromkeys(unused) | fields,
        )
        self.streams.append(stream := _PromptOutputs(prompt, sampling.output_kind, request.request_id))
        parent = ParentRequest(request) if sampling.n > 1 else None
        for index in range(sampling.n):
            sample = copy.copy(request)
            if parent:
                sample.request_id, sample.sampling_params = parent.get_child_info(index)
            self.requests.append(self._server.submit(sample, stream.collector, parent, index))

    def abort(self) -> None:
        for stream in self.streams:
            self._server.abort(stream.collector.request_id)

    def clean_up(self) -> None:
        """From 0.21, the API server does this after an unstreamed decode leg fails or loses its client."""
        from vllm.v1.engine.async_llm import AsyncLLM

        async def add(request: Any) -> None:
            core = self._server.core
            core.add_request(*core.preprocess_add_request(request))

        params = self._body.kv_transfer_params or {}
        notify = getattr(AsyncLLM, "notify_kv_transfer_request_rejected", None)
        is_streamed = self.streams[0].collector.aggregate
        if notify and params.get("do_remote_prefill") and not is_streamed:
            client = SimpleNamespace(engine_core=SimpleNamespace(add_request_async=add))
            asyncio.run(notify(client, self._body.request_id, params, data_parallel_rank=self._rank))

    @property
    def done(self) -> bool:
        ended = [stream.read() for stream in self.streams]
        return all(ended)

    @property
    def hand_off(self) -> Any:
        """The `kv_transfer_params` of the answer, which are those of its first prompt."""
        return self.hand_offs[-1]

    @property
    def hand_offs(self) -> Any:
        """Those of each output that has been read."""
        self.streams[0].read()
        return json.loads(json.dumps([output.kv_transfer_params for output in self.streams[0].outputs]))

    @property
    def outcome(self) -> str:
        """One of "right", "wrong", "error" and "hangs"."""
        if not self.done:
            return "hangs"
        found = set()
        for stream in self.streams:
            alone = answers.answer(stream.prompt, self._body.max_tokens, self._body.stop_token_ids or ())
            scored = 0 if self._body.prompt_logprobs is None else len(stream.prompt)
            is_scored = len(stream.outputs[0].prompt_logprobs or ()) == scored
            for index in range(self._body.n):
                if index in stream.endings and stream.endings[index].finish_reason == "error":
                    found.add("error")
                else:
                    found.add("right" if is_scored and stream.tokens.get(index) == alone else "wrong")
        return min(found, key=["wrong", "error", "right"].index)
