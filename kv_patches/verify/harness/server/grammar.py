"""The grammar of `answers`, in the place of a compiled one. The masks and their use are the engine's."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.reasoning import ReasoningParser
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from kv_patches.verify.harness.engine import VOCAB_SIZE
from kv_patches.verify.harness.server.answers import END_OF_THOUGHT, grammar_allows
from kv_patches.verify.harness.server.device import do_nothing


@StructuredOutputGrammar.register
@dataclass
class Grammar:
    accepted: list[int] = field(default_factory=list)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        allowed = [grammar_allows(len(self.accepted) + index, token) for index, token in enumerate(tokens)]
        return tokens[: [*allowed, False].index(False)]

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self.accepted += (valid := self.validate_tokens(tokens))
        return len(valid) == len(tokens)

    def rollback(self, num_tokens: int) -> None:
        del self.accepted[len(self.accepted) - num_tokens :]

    def fill_bitmask(self, bitmask: torch.Tensor, row: int) -> None:
        allowed = [grammar_allows(len(self.accepted), token) for token in range(VOCAB_SIZE)]
        bitmask[row] = torch.from_numpy(np.packbits(allowed, bitorder="little").view(np.int32))

    def is_terminated(self) -> bool:
        return False


class _Reasoner(ReasoningParser):
    """It looks only at new tokens, so that a prompt's end-of-thought token shows a look too far back."""

    def is_reasoning_end(self, input_ids: Iterable[int]) -> bool:
        return False

    def is_reasoning_end_streaming(self, input_ids: Iterable[int], delta_ids: Iterable[int]) -> bool:
        return END_OF_THOUGHT in list(delta_ids)

    extract_content_ids = extract_reasoning = extract_reasoning_streaming = do_nothing


_REASONER = _Reasoner(None)
_BACKEND = SimpleNamespace(
    allocate_token_bitmask=lambda rows: torch.full((rows, VOCAB_SIZE // 32), -1, dtype=torch.int32)
)


def script(manager: Any) -> None:
    """`manager` is a `StructuredOutputManager`."""

    def compile_at_once(request: Any) -> None:
        structure = request.structured_output_request
        structure.grammar, structure.reasoner = Grammar(), _REASONER

    # 0.18 keeps one reasoner and one backend, and later releases have several.
    vars(manager).update(reasoner=_REASONER, reasoner_cls=_Reasoner, grammar_init=compile_at_once)
    vars(manager).update(backend=_BACKEND, backends={"scripted": _BACKEND})
