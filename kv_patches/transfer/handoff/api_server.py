"""Tells the engine which requests share one body's `kv_transfer_params`, which only the API server knows.

A list of prompts, or `n` above 1, becomes several requests with the same parameters, and the answer has
room for one hand-off. The notes are plain fields, which other connectors ignore.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from kv_patches.engine.added_fields import LISTED, REPEAT, REPEATS, SAMPLE, SAMPLES
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer.handoff import check
from kv_patches.transfer.handoff.fields import Params
from kv_patches.transfer.handoff.protocols import (
    CompletionBody,
    CoreRequest,
    ParentOfSamples,
    SampleOutput,
    SamplingParams,
)

_KEY = "kv_transfer_params"


def params_of(sampling: SamplingParams | None) -> Any:
    return sampling.extra_args.get(_KEY) if sampling and sampling.extra_args else None


def _with(sampling: SamplingParams, params: Params | None) -> SamplingParams:
    """A copy of `sampling` with these parameters. The original is shared by all requests of one body."""
    changed = copy.copy(sampling)
    changed.extra_args = {**(sampling.extra_args or {}), _KEY: params}
    return changed


def _listed(prompts: object) -> list[object]:
    """The body's prompts as a list. A list of numbers is one prompt."""
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        return prompts
    return [prompts] if prompts else []


def _indices(body: CompletionBody) -> Iterator[int]:
    """For `state_of`. The server asks a body for sampling parameters once for each prompt, in order."""
    return itertools.count()


def note_list(inner: Inner[SamplingParams], body: CompletionBody) -> SamplingParams:
    sampling = inner()
    if not check.is_hand_off(params := params_of(sampling)):
        return sampling
    prompts = _listed(body.prompt) + _listed(body.prompt_embeds)
    if len(prompts) < 2:
        return sampling
    if prompts.count(prompts[0]) < len(prompts):
        return _with(sampling, {**params, LISTED: True})
    index = next(state_of(body, _indices)) % len(prompts)
    return _with(sampling, {**params, REPEAT: index, REPEATS: len(prompts)})


class AnswerOfSamples:
    """Makes sure that the answer to a body with `n` above 1 has its hand-off.

    One sample hands off, and a router may look for that in any output of the body.

    vLLM's own answer has the `kv_transfer_params` of the sample that ends last. NVIDIA Dynamo reads those of
    the first output. So every output from the hand-off on carries it, and on a prefill server a sample that
    ends before that has its last output sent with the hand-off, or with the end of the body.
    """

    def __init__(self, parent: ParentOfSamples) -> None:
        self._is_asked = bool(params_of(parent.sampling_params).get(check.HAND_OFF))
        self._params: Params | None = None
        self._early: SampleOutput | None = None

    def make_output(
        self,
        inner: Inner[SampleOutput | None],
        new_token_ids: object,
        pooling_output: object,
        finish_reason: object,
        stop_reason: object,
        kv_transfer_params: Params | None = None,
    ) -> SampleOutput | None:
        self._params = kv_transfer_params or self._params
        output = inner(new_token_ids, pooling_output, finish_reason, stop_reason, self._params)
        if output is None or finish_reason is None:
            return output
        if self._early is not None:
            # As the engine merges outputs for a client that reads slowly.
            self._early.add(output, aggregate=False)
            output, self._early = self._early, None
        if self._is_asked and not (self._params or output.finished):
            self._early = output
            return None
        return output


def is_sample(state: Any) -> bool:
    """Whether the output processor's `RequestState` is that of one of `n` samples with a hand-off."""
    return state.parent_req is not None and check.is_hand_off(params_of(state.parent_req.sampling_params))


def answer_of(state: Any) -> AnswerOfSamples:
    return state_of(state.parent_req, AnswerOfSamples)


def note_sample(
    inner: Inner[None],
    processor: object,
    request: CoreRequest,
    prompt: object,
    parent_req: ParentOfSamples | None = None,
    request_index: int = 0,
) -> None:
    """Marks a request as one of `n` samples, just before it goes to the engine core."""
    sampling = request.sampling_params
    params = params_of(sampling)
    parent = parent_req if check.is_hand_off(params) else None
    if sampling and parent:
        request.sampling_params = _with(sampling, {**params, SAMPLE: request_index, SAMPLES: parent.n})
    elif sampling and not isinstance(params, dict | None):
        request.sampling_params = _with(sampling, None)  # The output processor of 0.35 reads it.
    inner(request, prompt, parent_req, request_index)
