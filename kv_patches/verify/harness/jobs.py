"""A client of the simulated server: what it asks, what it gets, and whether that is right."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vllm.pooling_params import PoolingParams
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from kv_patches.verify.harness.peer import NO_TRANSFERS, Transfers
from kv_patches.verify.harness.server import adapters, answers, media
from kv_patches.verify.harness.server.answers import IMAGE_TOKEN, VOCABULARY, Image, View
from kv_patches.verify.harness.server.model import LIKELIEST, ONE


class Sampling(NamedTuple):
    """Seeded sampling. The right answer is what an idle server gives, which `alone.py` asks."""

    seed: int
    temperature: float = 2.0
    penalties: bool = False
    n: int = 1

    def parameters(self) -> dict[str, Any]:
        # The first makes the prompt's tokens the likeliest, and the others rule out those already sampled.
        penalties = {"repetition_penalty": 0.01, "presence_penalty": 2.0, "frequency_penalty": 2.0}
        return {"seed": self.seed, "temperature": self.temperature, "n": self.n} | (
            penalties if self.penalties else {}
        )


@dataclass(frozen=True)
class Job:
    name: str
    prompt: tuple[int, ...]
    max_tokens: int | None
    """None asks for an embedding, which takes `Setup.pooling`."""
    transfers: Transfers = NO_TRANSFERS
    arrives: int = 0
    aborts: int | None = None
    request_id: str | None = None
    """In place of the name, for ids that repeat."""
    priority: int = 0
    stops: tuple[int, ...] = ()
    logprobs: bool = False
    prompt_logprobs: bool = False
    later_chunks: tuple[tuple[int, ...], ...] = ()
    """The further turns of a streaming-input session."""
    grammar: bool = False
    reasons: bool = False
    """The grammar waits for an end-of-thought token, which this model never samples."""
    images: tuple[Image, ...] = ()
    """In the order of their offsets. They take `Setup.encoder_cache`, and `with_images` adds them."""
    adapter: int = 0
    """The id of its LoRA adapter, which takes `Setup.max_loras`."""
    sampling: Sampling | None = None
    """None is greedy."""

    def with_images(self, *images: Image) -> "Job":
        """They take the place of the prompt's tokens there."""
        prompt = list(self.prompt)
        for image in images:
            prompt[image.offset : image.offset + image.length] = [IMAGE_TOKEN] * image.length
        return replace(self, prompt=tuple(prompt), images=images)

    def view(self, mrope: bool = False) -> View:
        return View(self.images, mrope, self.adapter)

    def samples(self) -> list["Job"]:
        """With `n` above 1, the requests that the engine makes of it."""
        if (sampling := self.sampling) is None or sampling.n == 1:
            return [self]
        return [
            replace(
                self,
                name=f"{index}_{self.name}",
                request_id=f"{index}_{self.id}",
                sampling=sampling._replace(seed=sampling.seed + index, n=1),
            )
            for index in range(sampling.n)
        ]

    @property
    def id(self) -> str:
        return self.request_id or self.name

    @property
    def inputs(self) -> tuple[tuple[int, ...], ...]:
        """As `AsyncLLM` sends them: a session ends with one more, which only says so."""
        return (self.prompt, *self.later_chunks, (0,)) if self.later_chunks else (self.prompt,)

    def request(self, turn: int) -> dict[str, Any]:
        """The fields of an `EngineCoreRequest`."""
        return {
            "request_id": self.id,
            "prompt_token_ids": list(self.inputs[turn]),
            "mm_features": list(map(media.feature, self.images)) if self.images and not turn else None,
            "lora_request": adapters.request(self.adapter),
            "sampling_params": None if self.max_tokens is None else self._sampling(),
            "pooling_params": PoolingParams(task="embed") if self.max_tokens is None else None,
            "priority": self.priority,
            "resumable": turn < len(self.inputs) - 1,
            "reasoning_ended": not self.reasons,
        }

    def _sampling(self) -> Any:
        return SamplingParams(
            max_tokens=self.max_tokens,
            stop_token_ids=list(self.stops),
            logprobs=0 if self.logprobs else None,
            prompt_logprobs=0 if self.prompt_logprobs else None,
            structured_outputs=StructuredOutputsParams(regex=".*") if self.grammar else None,
            output_kind=RequestOutputKind.DELTA,
            **self.sampling.parameters() if self.sampling else {"temperature": 0},
        )

    def alone(self, mrope: bool = False) -> list[int]:
        """What a greedy client gets when nothing else runs."""
        context: list[int] = []
        stream: list[int] = []
        for chunk in (self.prompt, *self.later_chunks):
            constrained = self.grammar and not self.reasons
            answer = answers.answer(
                [*context, *chunk], self.max_tokens or 1, self.stops, constrained, self.view(mrope)
            )
            context += [*chunk, *answer[:-1]]
            stream += answer
        return stream


def job(
    name: str, prompt_length: int, max_tokens: int | None, transfers: Transfers = NO_TRANSFERS, **options: Any
) -> Job:
    """A job whose prompt shares no prefix with another's."""
    start = sum(name.encode()) * 7
    prompt = options.pop("prompt", tuple((start + i) % VOCABULARY for i in range(prompt_length)))
    return Job(name, prompt, max_tokens, transfers, **options)


@dataclass
class Client:
    job: Job
    mrope: bool = False
    """The server's model has M-RoPE."""
    expected: list[int] | None = None
    """In place of `job.alone()`."""
    request: Any = None
    """The scheduler's, once it has been sent."""
    stream: list[int] = field(default_factory=list)
    logprob_tokens: list[int] = field(default_factory=list)
    prompt_logprobs: list[Any] = field(default_factory=list)
    inputs_sent: int = 0
    done: bool = False
    failed: bool = False
    cut_short: bool = False
    started_at: int | None = None
    """The tokens that counted as computed in its first step: those that were loaded or cached."""

    def put(self, output: Any) -> None:
        """The output processor calls it with each `RequestOutput`."""
        self.done = output.finished
        if self.job.max_tokens is None:
            embedding = output.outputs.data
            self.cut_short = not len(embedding)
            self.stream += [] if self.cut_short else [round(float(embedding[LIKELIEST] / embedding[ONE]))]
            return
        self.prompt_logprobs += output.prompt_logprobs or ()
        for completion in output.outputs:
            self.done |= not self.job.later_chunks and completion.finished()  # Other samples may go on.
            self.stream += completion.token_ids
            if completion.token_ids:  # Without a new token, the output processor sends the old logprobs.
                self.logprob_tokens += [token for position in completion.logprobs or () for token in position]
            self.failed |= completion.finish_reason == "error"
            # vllm-ascend's recompute scheduler sends a request back to the proxy in place of preempting it.
            self.cut_short |= completion.finish_reason == "abort" or completion.stop_reason == "recomputed"

    def complaint(self) -> str | None:
        job, expected = self.job, self.expected or self.job.alone(self.mrope)
        is_whole = self.done and not (self.cut_short or self.failed)
        if self.stream != (expected if is_whole else expected[: len(self.stream)]):
            return f"request {job.name} got the tokens {self.stream}, but alone it gets {expected}"
        if job.logprobs and self.logprob_tokens != self.stream:
            return f"request {job.name} got logprobs for {self.logprob_tokens} with the tokens {self.stream}"
        if job.prompt_logprobs and self.stream and not self._has_its_prompt_logprobs():
            return f"request {job.name} got no prompt logprobs, or wrong ones"
        if job.reasons and self.request and (fed := self.request.structured_output_request.grammar.accepted):
            return f"request {job.name}'s grammar was fed {fed} while it was still reasoning"
        return None

    def _has_its_prompt_logprobs(self) -> bool:
        states, prompt = answers.states(self.job.view(self.mrope).of(self.job.prompt)), self.job.prompt
        expected = [
            {token: 1 + answers.rank(state, token)} for state, token in zip(states, prompt, strict=False)
        ]
        got = [
            {token: each.rank for token, each in position.items()} for position in self.prompt_logprobs[1:]
        ]
        # The model gives all special tokens one logit, so their ranks are ties.
        return len(got) == len(prompt) - 1 and all(
            one == other or one.keys() == other.keys() == {IMAGE_TOKEN}
            for one, other in zip(got, expected[1:], strict=True)
        )
