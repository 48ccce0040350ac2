"""Chat on the first stage: the text, and a handle from which the next stages make the speech."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Any

from kv_patches.omni.standalone.engine import Run, of_client
from kv_patches.omni.standalone.stage import Config, Stage
from kv_patches.runtime import Inner


def stage_of(handler: Any) -> Stage | None:
    """The handler's stage, if that answers chats for a longer pipeline."""
    standalone = of_client(handler.engine_client)
    return standalone.stage if standalone and standalone.stage.chats else None


async def give_handle(inner: Inner[Awaitable[object]], handler: Any, request: Any) -> object:
    stage, asked = stage_of(handler), request.model_extra.get("modalities")
    assert stage
    if asked is None or asked == []:
        asked = list(stage.modalities)
    # Anything else is for the handler to refuse.
    speaks = False
    if isinstance(asked, list) and all(isinstance(m, str) and m in stage.modalities for m in asked):
        request.modalities = ["text"]
        speaks = set(asked) != {"text"}
    try:
        passed_on = _take_later_sampling(stage, request.model_extra)
    except ValueError as error:
        return handler.create_error_response(str(error))
    run = Run(feeds_next_stage=speaks, gives_handle=speaks and stage.sends, passed_on=passed_on)
    with run.current():
        reply = await inner(request)
    return _with_handle(reply, run) if run.gives_handle and isinstance(reply, AsyncGenerator) else reply


def _take_later_sampling(stage: Stage, fields: Config) -> Config:
    """Leaves the first entry of `sampling_params_list` to the chat handler, which knows only one stage."""
    from kv_patches.omni.standalone import bodies, sampling

    if not isinstance(listed := fields.pop("sampling_params_list", None), list | None):
        raise ValueError("sampling_params_list must be a list, with an entry for each stage")
    own, later = sampling.split(listed, stage.id, stage.num_stages)
    if own is not None:
        fields["sampling_params_list"] = [own]
    return bodies.PassedOn(sampling_params_list=later).model_dump(exclude_none=True)


async def _with_handle(events: AsyncGenerator[str, None], run: Run) -> AsyncIterator[str]:
    """Puts the handle on the chunk that has the finish reason."""
    async with contextlib.aclosing(events):
        async for event in events:
            if run.handle and event.startswith("data: {"):
                chunk = json.loads(event.removeprefix("data: "))
                if any(choice.get("finish_reason") for choice in chunk.get("choices", ())):
                    chunk["kv_transfer_params"] = run.handle
                    event = f"data: {json.dumps(chunk)}\n\n"
            yield event
