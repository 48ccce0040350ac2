"""A client of the simulated engine: what it asks, what it gets, and whether that is right."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from kv_patches.verify.harness.engine import Setup, make_request
from kv_patches.verify.harness.paged_worker import VOCABULARY, Model

END_OF_THOUGHT = VOCABULARY + 1


@dataclass(frozen=True)
class Job:
    name: str
    prompt: tuple[int, ...]
    max_tokens: int | None
    """None asks for an embedding."""
    arrives: int = 0
    aborts: int | None = None
    request_id: str | None = None
    """In place of the name, for ids that repeat."""
    priority: int = 0
    stops: tuple[int, ...] = ()
    loads: bool = False
    """Its prompt's KV comes from a prefill server."""
    hands_off: bool = False
    """Its prompt's KV goes to a decode server."""
    logprobs: bool = False
    prompt_logprobs: bool = False
    later_chunks: tuple[tuple[int, ...], ...] = ()
    """The further turns of a streaming-input session."""
    grammar: bool = False
    reasons: bool = False
    """The grammar waits for an end-of-thought token, which this model never samples."""

    @property
    def id(self) -> str:
        return self.request_id or self.name

    def request(self, setup: Setup, chunk: tuple[int, ...], order: int) -> Any:
        sampling = {
            "stop_token_ids": list(self.stops),
            "logprobs": 0 if self.logprobs else None,
            "prompt_logprobs": 0 if self.prompt_logprobs else None,
            "structured_outputs": StructuredOutputsParams(regex=".*") if self.grammar else None,
        }
        arguments = {
            "priority": self.priority,
            "arrival_time": float(order),
            "resumable": bool(self.later_chunks),
        }
        request = make_request(setup, self.id, list(chunk), self.max_tokens, sampling, **arguments)
        request.kv_transfer_params = {"do_remote_prefill": self.loads, "do_remote_decode": self.hands_off}
        return request

    def alone(self, model: Model) -> list[int]:
        """What the client gets when nothing else runs."""
        if self.max_tokens is None:
            return model.kv(list(self.prompt))[-1:]
        context: list[int] = []
        stream: list[int] = []
        for chunk in (self.prompt, *self.later_chunks):
            answer = model.answer(context + list(chunk), self.max_tokens, self.stops)
            context += [*chunk, *answer[:-1]]
            stream += answer
        return stream


def job(name: str, prompt_length: int, max_tokens: int | None, **options: Any) -> Job:
    """A job whose prompt shares no prefix with another's."""
    start = sum(name.encode()) * 7
    return Job(name, tuple((start + i) % VOCABULARY for i in range(prompt_length)), max_tokens, **options)


@dataclass
class Grammar:
    """Accepts anything, and remembers it."""

    accepted: list[int] = field(default_factory=list)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self.accepted += tokens
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens

    def is_terminated(self) -> bool:
        return False


REASONER = SimpleNamespace(
    is_reasoning_end=lambda tokens: False,
    find_reasoning_end=lambda tokens: None,
    is_reasoning_end_streaming=lambda tokens, new_tokens: END_OF_THOUGHT in list(new_tokens),
)


@dataclass
class Client:
    job: Job
    stream: list[int] = field(default_factory=list)
    logprob_tokens: list[int] = field(default_factory=list)
    prompt_logprobs: list[list[int]] = field(default_factory=list)
    grammar: Grammar = field(default_factory=Grammar)
    turns_sent: int = 0
    turns_ended: int = 0
    cut_short: bool = False

    @property
    def done(self) -> bool:
        return self.cut_short or self.turns_ended > len(self.job.later_chunks)

    def receive(self, output: Any) -> None:
        self.stream += output.new_token_ids
        if output.pooling_output is not None:
            self.stream.append(int(output.pooling_output))
        if output.new_logprobs is not None:
            self.logprob_tokens += output.new_logprobs.logprob_token_ids[:, 0].tolist()
        if output.new_prompt_logprobs_tensors is not None:
            self.prompt_logprobs.append(output.new_prompt_logprobs_tensors.logprob_token_ids[:, 0].tolist())
        self.turns_ended += output.finished
        # vllm-ascend's recompute scheduler sends a request back to the proxy in place of preempting it.
        self.cut_short |= output.stop_reason == "recomputed"

    def complaint(self, model: Model) -> str | None:
        job, expected = self.job, self.job.alone(model)
        if self.stream != (expected if self.done and not self.cut_short else expected[: len(self.stream)]):
            return f"request {job.name} got the tokens {self.stream}, but alone it gets {expected}"
        if job.logprobs and self.logprob_tokens != self.stream:
            return f"request {job.name} got logprobs for {self.logprob_tokens} with the tokens {self.stream}"
        if job.prompt_logprobs and self.stream and self.prompt_logprobs != [list(job.prompt[1:])]:
            return f"request {job.name} got its prompt logprobs {len(self.prompt_logprobs)} times, not once"
        if job.grammar and self.grammar.accepted != ([] if job.reasons else self.stream):
            when = "while it was still reasoning" if job.reasons else f"for the stream {self.stream}"
            return f"request {job.name}'s grammar was fed {self.grammar.accepted} {when}"
        return None
