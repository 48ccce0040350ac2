"""The API server's objects, as far as the check of a hand-off uses them."""

from typing import Any, Protocol


class SamplingParams(Protocol):
    extra_args: dict[str, Any] | None


class CompletionBody(Protocol):
    prompt: object
    prompt_embeds: object


class CoreRequest(Protocol):
    external_req_id: str | None
    data_parallel_rank: int | None
    sampling_params: SamplingParams | None


class ParentOfSamples(Protocol):
    n: int
    sampling_params: SamplingParams


class SampleOutput(Protocol):
    finished: bool

    def add(self, next_output: "SampleOutput", aggregate: bool) -> None: ...
