"""A worker with a paged KV store, whose tokens depend on the KV that it really reads.

Like a real worker it knows only what each `SchedulerOutput` tells it. A block that was freed too
soon, or never written, gives other tokens than `Model.answer`, which runs a request alone.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.v1 import outputs

from kv_patches.verify.harness.engine import Setup

VOCABULARY = 100
"""Sampled tokens are below it. Those above can stand for special tokens."""


@dataclass(frozen=True)
class Model:
    windows: tuple[int | None, ...]

    def context(self, group: int, position: int) -> range:
        """The earlier positions that attention reads."""
        window = self.windows[group]
        return range(max(0, position - window + 1) if window else 0, position)

    def state(self, token: int, position: int, read: list[list[int]]) -> int:
        return hash((token, position, *map(tuple, read)))

    def kv(self, tokens: list[int]) -> list[int]:
        states: list[int] = []
        for position, token in enumerate(tokens):
            read = [[states[i] for i in self.context(group, position)] for group in range(len(self.windows))]
            states.append(self.state(token, position, read))
        return states

    def answer(self, prompt: list[int], max_tokens: int, stops: tuple[int, ...] = ()) -> list[int]:
        answer: list[int] = []
        while len(answer) < max_tokens and not (answer and answer[-1] in stops):
            answer.append(self.kv(prompt + answer)[-1] % VOCABULARY)
        return answer


@dataclass
class _Sequence:
    tokens: list[int]
    prompt_length: int
    tables: list[list[int]]
    computed: int
    pooling: bool
    owes_prompt_logprobs: bool


class PagedWorker:
    def __init__(self, setup: Setup, resends_prompt_logprobs: bool = False) -> None:
        self.model = Model(setup.windows)
        self.store: dict[tuple[int, int], int] = {}
        """By block and offset."""
        self.sequences: dict[str, _Sequence] = {}
        self._block_size = setup.block_size
        self._resends_prompt_logprobs = resends_prompt_logprobs

    def slot(self, table: list[int], position: int) -> tuple[int, int]:
        return table[position // self._block_size], position % self._block_size

    def execute(self, batch: Any) -> Any:
        for request_id in batch.finished_req_ids:
            self.sequences.pop(request_id, None)
        for new in batch.scheduled_new_reqs:
            self._admit(new)
        self._follow(batch.scheduled_cached_reqs)

        sampled, pooled, prompt_logprobs = [], [], {}
        for request_id, count in batch.num_scheduled_tokens.items():
            sequence = self.sequences[request_id]
            state, tokens = self._run(
                sequence, count, len(batch.scheduled_spec_decode_tokens.get(request_id, ()))
            )
            sampled.append(tokens)
            pooled.append(torch.tensor(state) if sequence.pooling and state is not None else None)
            if tokens and sequence.owes_prompt_logprobs:
                sequence.owes_prompt_logprobs = False
                scored = torch.tensor(sequence.tokens[1 : sequence.prompt_length])[:, None]
                prompt_logprobs[request_id] = outputs.LogprobsTensors(scored, scored.float(), scored[:, 0])
        return model_output(
            list(batch.num_scheduled_tokens),
            sampled_token_ids=sampled,
            logprobs=_logprobs(sampled),
            prompt_logprobs_dict=prompt_logprobs,
            pooler_output=pooled,
        )

    def _admit(self, new: Any) -> None:
        """The V2 runner gets resumed requests as new ones, with their output so far."""
        tokens = list(new.prefill_token_ids or new.prompt_token_ids)
        owes = new.sampling_params is not None and new.sampling_params.prompt_logprobs is not None
        if known := self.sequences.get(new.req_id):
            again = self._resends_prompt_logprobs and len(tokens) == len(new.prompt_token_ids)
            owes = owes and (known.owes_prompt_logprobs or again)
        self.sequences[new.req_id] = _Sequence(
            tokens=tokens,
            prompt_length=len(new.prompt_token_ids),
            tables=[list(table) for table in new.block_ids],
            computed=new.num_computed_tokens,
            pooling=new.pooling_params is not None,
            owes_prompt_logprobs=owes,
        )

    def _follow(self, cached: Any) -> None:
        # Releases without the V1 runner resume no request this way.
        resumed = vars(cached).get("resumed_req_ids", ())
        for index, request_id in enumerate(cached.req_ids):
            sequence = self.sequences[request_id]
            blocks, computed = cached.new_block_ids[index], cached.num_computed_tokens[index]
            del sequence.tokens[sequence.prompt_length + cached.num_output_tokens[index] :]
            if request_id in resumed:
                sequence.tables, sequence.computed = [list(table) for table in blocks], computed
                sequence.tokens = list(cached.all_token_ids.get(request_id, sequence.tokens))
                continue
            # An async scheduler counts drafts that this worker knows were rejected.
            sequence.computed = min(sequence.computed, computed)
            for table, more in zip(sequence.tables, blocks or (), strict=False):
                table += more

    def _run(self, sequence: _Sequence, count: int, drafts: int) -> tuple[int | None, list[int]]:
        """The last state if the input is used up, and the tokens sampled."""
        state = 0
        for _ in range(count - drafts):
            known = sequence.computed < len(sequence.tokens)
            state = self._forward(sequence, sequence.tokens[sequence.computed] if known else -1)
        if sequence.computed < len(sequence.tokens):
            return None, []
        if sequence.pooling:
            return state, []
        accepted = (state >> 8) % (drafts + 1)
        sampled = [state % VOCABULARY]
        for _ in range(accepted):
            sampled.append(self._forward(sequence, sampled[-1]) % VOCABULARY)
        for position in range(sequence.computed, sequence.computed + drafts - accepted):
            self._write(sequence, position, -1)
        sequence.tokens += sampled
        return state, sampled

    def _forward(self, sequence: _Sequence, token: int) -> int:
        position = sequence.computed
        read = [
            [self.store.get(self.slot(table, earlier), 0) for earlier in self.model.context(group, position)]
            for group, table in enumerate(sequence.tables)
        ]
        state = self.model.state(token, position, read)
        self._write(sequence, position, state)
        sequence.computed += 1
        return state

    def _write(self, sequence: _Sequence, position: int, state: int) -> None:
        for table in sequence.tables:
            self.store[self.slot(table, position)] = state


def _logprobs(sampled: list[list[int]]) -> Any:
    tokens = np.array([token for row in sampled for token in row], dtype=np.int64)[:, None]
    starts = np.cumsum([0, *map(len, sampled)]).tolist()
    return outputs.LogprobsLists(
        tokens, np.zeros(tokens.shape, np.float32), np.ones(len(tokens), np.int64), starts
    )


def model_output(request_ids: list[str], **values: Any) -> Any:
    """A `ModelRunnerOutput`. The newest releases have no index by request id."""
    if any(field.name == "req_id_to_index" for field in dataclasses.fields(outputs.ModelRunnerOutput)):
        values["req_id_to_index"] = {request_id: index for index, request_id in enumerate(request_ids)}
    return outputs.ModelRunnerOutput(req_ids=request_ids, **values)
