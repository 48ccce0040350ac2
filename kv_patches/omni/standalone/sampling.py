"""A request's `sampling_params_list`, which has one entry for each stage of the pipeline.

A stage uses its own entry, and passes the later ones on in its reply. A stage with no entry, or with null,
uses its deploy config's sampling. vllm-omni checks nothing of a later stage's entry, and a token id beyond
the logits ends the engine. So an entry may set only the fields below, and its token ids are checked.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from pydantic import ConfigDict, Field, StrictInt, with_config
from typing_extensions import TypedDict

_Natural = Annotated[StrictInt, Field(ge=0, lt=2**31)]
_TOKEN_FIELDS = ("stop_token_ids", "allowed_token_ids", "logit_bias")


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
class StageSampling(TypedDict, total=False):
    """Fields of vLLM's `SamplingParams`."""

    temperature: float
    top_p: float
    top_k: Annotated[StrictInt, Field(lt=2**31)]
    min_p: float
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: Annotated[float, Field(lt=2**31)]
    max_tokens: _Natural
    min_tokens: _Natural
    stop_token_ids: list[_Natural]
    allowed_token_ids: Annotated[list[_Natural], Field(min_length=1)]
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
    ignore_eos: bool
    detokenize: bool


def split(
    listed: Sequence[Any] | None, stage_id: int, num_stages: int
) -> tuple[Any, list[StageSampling | None] | None]:
    """The stage's own entry, and the list that it passes on. Each is None if there is nothing to say."""
    if len(listed := listed or []) > num_stages:
        raise ValueError(f"sampling_params_list has {len(listed)} entries, for {num_stages} stages")
    own, *later = listed[stage_id:] or [None]
    return own, [None] * (stage_id + 1) + later if any(each is not None for each in later) else None


def params_of(entry: StageSampling, vocab_size: int, base: Any = None) -> Any:
    """As in vllm-omni, a field that the entry lacks has vLLM's default. With `base`, it has that one's."""
    from vllm import SamplingParams

    fields: dict[str, Any] = dict(entry)
    for name in _TOKEN_FIELDS:
        if max(fields.get(name, ()), default=-1) >= vocab_size:
            raise ValueError(f"sampling_params_list: this stage's {name} must be below {vocab_size}")
    kept = msgspec.structs.asdict(base) if base else {}
    return SamplingParams(
        **{name: value for name, value in kept.items() if not name.startswith("_")} | fields
    )
