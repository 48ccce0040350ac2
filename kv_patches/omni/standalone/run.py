"""Runs one checked body of `POST /v1/stage/run` on the stage."""

import asyncio
import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
import soundfile
import torch
from fastapi.responses import JSONResponse, Response
from vllm.sampling_params import RequestOutputKind
from vllm_omni.engine import serialization
from vllm_omni.entrypoints.openai.protocol.audio import CreateAudio

from kv_patches.engine.added_fields import HANDLE, INPUT_LIMIT, MODEL_FAILED
from kv_patches.omni.standalone import codes, handoff, models, releases, sampling, scheduler, signatures
from kv_patches.omni.standalone.bodies import (
    NO_CLONING,
    DownstreamRequest,
    EntryRequest,
    Handle,
    PassedOn,
    StageError,
    StageOutput,
)
from kv_patches.omni.standalone.engine import Run, Standalone
from kv_patches.omni.standalone.protocols import (
    OmniClient,
    OmniPrompt,
    OmniRequestOutput,
    OmniRequestOutputs,
    SpeechHandler,
)
from kv_patches.runtime import Intervention, logger

DEFAULT_MAX_TOKENS = 65536
REFUSED_SENDERS = Intervention("omni_refused_senders", "Handles that named a host that is not allowed")
_ALTERED = "the handle is damaged: its prompt or additional_information was changed. Pass it on as it came"
_PAYLOAD_GROUPS = ("hidden_states", "embed", "ids", "codes", "meta")


class RunHandler:
    def __init__(self, standalone: Standalone, client: OmniClient, speech: SpeechHandler) -> None:
        self.stage, self._senders = standalone.stage, standalone.senders
        self._client, self._speech = client, speech
        self._max_tokens = (self.stage.config.default_sampling_params or {}).get("max_tokens")
        model = client.model_config
        self._decodes = model.worker_type == "generation"
        # An autoregressive stage needs room for one token of its own.
        self._longest = model.max_model_len - (0 if self._decodes else 1)
        # As in vLLM, the vocabulary of a model with no tokenizer is not taken as a limit.
        self._vocabulary = (not model.skip_tokenizer_init and model.get_vocab_size()) or 2**31

    async def entry(self, body: EntryRequest, request_id: str) -> Response:
        stage = self.stage
        self._check_mode(body.output_mode or ("final" if stage.makes_audio else "intermediate"))
        if stage.following and models.input_of(stage.following).needs_chat:
            raise StageError(400, "this model speaks only its answers to chats: use /v1/chat/completions")
        self._check_voice(body)
        if unknown := await self._speech._check_model(body):
            raise StageError(unknown.error.code, unknown.error.message)

        own, options = self._options(PassedOn(), body)
        limits = (self._max_tokens, body.max_new_tokens, (own or {}).get("max_tokens"))
        run = self._run(body.max_tokens or (None if any(limits) else DEFAULT_MAX_TOKENS), options)
        if own:
            # The speech handler sets the model's stop tokens and seeds, so the entry is laid over its work.
            run.adjust = partial(sampling.params_of, own, self._client.model_config.get_vocab_size())
        with run.current():
            _, outputs, _ = await self._speech._prepare_speech_generation(body, request_id)
        releases.forget_speech_request(self._speech, request_id)
        # The handler may only now have read a voice that another server has stored.
        self._check_voice(body)
        output = await _last(outputs, None, None)
        return await self._reply(run, output, options, request_id)

    async def downstream(self, body: DownstreamRequest, request_id: str) -> Response:
        self._check_mode(body.output_mode or "final")
        # A vocoder generates no tokens, so there max_tokens bounds the codes that it decodes.
        limit = min(self._longest, body.max_tokens) if self._decodes and body.max_tokens else self._longest
        own_args: dict[str, object] = {}
        if handle := body.kv_transfer_params:
            prompt, earlier = await self._by_handle(handle, limit), handle.options
            sender = handle.model_dump(include={"source_host", "source_port", "remote_request_id"})
            # A vocoder's prompt is its payload, so there an address alone is a whole handle.
            if not (self._decodes and handle.is_only_an_address()):
                sender |= {"signature": handle.signature or "", "digest": handle.digest()}
            own_args = {HANDLE: sender, INPUT_LIMIT: limit}
        elif body.stage_output:
            prompt, earlier = self._inline(body.stage_output, limit), body.stage_output.options
        else:
            raise StageError(
                400, f"{self.stage} needs the previous stage's stage_output or kv_transfer_params"
            )

        own, options = self._options(earlier, body)
        if own is None:
            params = self._client.default_sampling_params_list[0].clone()
            params.max_tokens = self._max_tokens or DEFAULT_MAX_TOKENS
        else:
            params = sampling.params_of(own, self._client.model_config.get_vocab_size())
        # A request whose `min_tokens` do not fit the model would never end.
        room = self._client.model_config.max_model_len - len(prompt["prompt_token_ids"])
        params.min_tokens = min(params.min_tokens, room)
        if self.stage.sends and params.repetition_penalty == 1:
            # With async scheduling, a runner knows a request's tokens only if a penalty needs them, and a
            # talker's transform makes no payload without them. In float32 this penalty is still 1.
            params.repetition_penalty += 1e-9
        params.output_kind = RequestOutputKind.FINAL_ONLY
        params.extra_args = (params.extra_args or {}) | own_args
        run = self._run(body.max_tokens or params.max_tokens, options)
        with run.current():
            outputs = self._client.generate(prompt, request_id=request_id, sampling_params_list=[params])
        output = await _last(outputs, handle, limit)
        return await self._reply(run, output, options, request_id)

    def _options(self, earlier: PassedOn, body: PassedOn) -> tuple[sampling.StageSampling | None, PassedOn]:
        """This stage's own sampling, and the options that remain."""
        given = body.model_dump(include=set(PassedOn.model_fields), exclude_none=True)
        entries = itertools.zip_longest(earlier.sampling_params_list or (), body.sampling_params_list or ())
        listed = [old if new is None else new for old, new in entries]
        own, later = sampling.split(listed, self.stage.id, self.stage.num_stages)
        return own, earlier.model_copy(update=given | {"sampling_params_list": later})

    def _run(self, max_tokens: int | None, options: PassedOn) -> Run:
        passed_on = options.model_dump(exclude_none=True)
        return Run(self.stage.following is not None, self.stage.sends, max_tokens, passed_on=passed_on)

    def _check_voice(self, body: EntryRequest) -> None:
        if (body.voice or "").lower() in releases.cloned_voices(self._speech):
            raise StageError(400, f"{NO_CLONING} (voice {body.voice!r})")

    def _check_mode(self, mode: str) -> None:
        if mode == "final" and not self.stage.makes_audio:
            raise StageError(400, f'{self.stage} makes no audio: ask it for "output_mode": "intermediate"')
        if mode == "intermediate" and self.stage.following is None:
            raise StageError(400, f'{self.stage} is the last, so it has no "intermediate" output')

    def _inline(self, given: StageOutput, limit: int) -> OmniPrompt:
        if not (wanted := models.input_of(self.stage.config)).takes_codes:
            raise StageError(400, f"{self.stage} needs hidden states or text, which only a handle can bring")
        # An autoregressive model's ids index its embeddings, whether or not it has a tokenizer.
        codebook_size = wanted.codebook_size or self.stage.settings.get("codebook_size")
        size = codebook_size if self._decodes else self._client.model_config.get_vocab_size()
        flat = given.codes
        # On an accelerator, a code beyond the codebook fails an assertion that ends the engine.
        if not size and given.checksum != signatures.checksum_of(flat):
            raise StageError(
                400,
                f"the codebook of {self.stage} is not known, so it takes only the previous stage's "
                "stage_output, unchanged. For other codes, set codebook_size in the `extra` of its "
                "input connector",
            )
        self._check_fit(len(flat), max(flat), limit, size)
        if len(flat) % wanted.codebooks:
            raise StageError(
                400, f"the model takes whole frames of {wanted.codebooks} codes, not {len(flat):,}"
            )
        # Some models read the prompt, and some the payload that a connector would have brought.
        payload = {"codes": {"audio": torch.tensor(flat)}, "meta": {"finished": torch.tensor(True)}}
        return {"prompt_token_ids": flat, "additional_information": payload}

    async def _by_handle(self, handle: Handle, limit: int) -> OmniPrompt:
        stage, host = self.stage, handle.source_host
        if not await self._senders.allows(host):
            REFUSED_SENDERS.record("a handle named %r", host)
            raise StageError(
                403,
                f"the handle names the host {host!r}, which is neither loopback nor in the deploy config. "
                "To allow it, start this server with --allowed-senders HOST_OR_CIDR",
            )
        if not stage.receives:
            raise StageError(400, f"{stage} has no connector with an address, so it takes only stage_output")
        if handle.remote_stage_id not in (None, stage.id - 1):
            raise StageError(
                400, f"the handle is for stage {handle.remote_stage_id + 1}, and this is {stage}"
            )
        tokens, counts = zip(*handle.prompt, strict=True)
        self._check_fit(sum(counts), max(tokens), limit, None)
        if handle.signature and not signatures.has_checksum(handle.signature, handle.digest()):
            raise StageError(400, _ALTERED)
        _check_information(handle.additional_information)
        return {
            "prompt_token_ids": [token for token, count in handle.prompt for _ in range(count)],
            "additional_information": handle.additional_information,
        }

    def _check_fit(self, count: int, largest: int, limit: int, codebook_size: int | None) -> None:
        if count > limit:
            bound = "its max_tokens" if limit < self._longest else "the model's max_model_len"
            raise StageError(400, f"the request has {count:,} codes, and {bound} allows {limit:,}")
        if largest >= (size := codebook_size or self._vocabulary):
            raise StageError(400, f"a code is out of the model's range, which is 0 to {size - 1}")

    async def _reply(
        self, run: Run, output: OmniRequestOutput, options: PassedOn, request_id: str
    ) -> Response:
        if self.stage.makes_audio:
            audio = await asyncio.to_thread(self._audio, output.multimodal_output, options)
            return Response(audio.audio_data, media_type=audio.media_type)

        frames = self._frames(run, output)
        stage_output: dict[str, Any] = {"codes": {"audio": frames}} if frames else {}
        if frames and self.stage.following and not models.input_of(self.stage.following).codebook_size:
            stage_output["checksum"] = signatures.checksum_of(codes.flatten(frames))
        reply = {"request_id": request_id, "stage_output": stage_output, "finished": True}
        if run.handle:
            reply["kv_transfer_params"] = output.kv_transfer_params
        elif not frames:
            raise StageError(500, f"{self.stage} made no codes, and has no connector to send anything else")
        if run.passed_on:
            stage_output["options"] = run.passed_on
        return JSONResponse(reply)

    def _frames(self, run: Run, output: OmniRequestOutput) -> list[list[int]]:
        is_async = bool(self._client.vllm_config.scheduler_config.async_scheduling)
        try:
            return handoff.frames(self.stage, releases.stage_output(output), is_async)
        except Exception as error:
            # A model's transform may need the worker, where it has made the handle's payload.
            if run.handle:
                logger.debug("kv-patches: %s gives no codes beside its handle: %r", self.stage, error)
                return []
            raise RuntimeError(f"the transform of {self.stage} failed: {error!r}") from error

    def _audio(self, produced: Mapping[str, Any], options: PassedOn) -> Any:
        samples = produced.get("audio")
        if isinstance(samples, list):
            samples = torch.cat(samples, dim=-1)
        if samples is None or samples.numel() == 0:
            raise StageError(
                400, "the model made no audio of these codes: do they have all of its codebooks?"
            )
        rate = self._client.engine.stage_pools[0]._infer_audio_sample_rate(dict(produced))
        audio = CreateAudio(
            audio_tensor=torch.atleast_1d(samples.float().squeeze()).numpy(),
            sample_rate=rate,
            response_format=options.response_format or "wav",
            speed=options.speed or 1,
            output_sample_rate=options.sample_rate,
            base64_encode=False,
        )
        try:
            return self._speech.create_audio(audio)
        except soundfile.LibsndfileError as error:
            raise StageError(400, f"{audio.response_format} cannot hold this audio: {error}") from error
        except ValueError as error:
            raise StageError(400, f"{error} The audio has {samples.numel():,} samples.") from error


def _check_information(information: dict[str, Any]) -> None:
    """Refuses information that cannot be sent to the worker or merged there, which would end the engine."""
    try:
        msgspec.msgpack.encode(information)
        sent = serialization.serialize_additional_information(information)
        arrived = serialization.deserialize_additional_information(sent)
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise StageError(400, f"the handle is damaged: {error}") from error
    for group in _PAYLOAD_GROUPS:
        if not isinstance(arrived.get(group, {}), dict):
            raise StageError(400, f"the handle is damaged: additional_information.{group} is not an object")


async def _last(outputs: OmniRequestOutputs, handle: Handle | None, limit: int | None) -> OmniRequestOutput:
    """The request's last output. Raises if the engine ended the request early."""
    try:
        output = [output async for output in outputs][-1]
    except RuntimeError as error:
        # From 0.30, a failed request has no output, and its stop reason is raised.
        _check_stop_reason(str(error), handle, limit)
        raise
    completion = output.outputs[0]
    _check_stop_reason(completion.stop_reason, handle, limit)
    if MODEL_FAILED in (output.multimodal_output or ()):
        raise StageError(500, "the model could not decode these codes, or others in their batch. See its log")
    if completion.finish_reason in ("error", "abort"):
        raise StageError(500, f"the engine ended the request: {completion.stop_reason or 'aborted'}")
    return output


def _check_stop_reason(reason: object, handle: Handle | None, limit: int | None) -> None:
    if handle and reason == scheduler.NO_PAYLOAD:
        raise StageError(
            504,
            f"no payload came from {handle.source_host}:{handle.source_port} within "
            "VLLM_OMNI_INPUT_WAIT_TIMEOUT_S: the sender is down, "
            "or the handle has expired or was already used",
        )
    if reason == scheduler.PAYLOAD_TOO_LONG:
        raise StageError(400, f"the payload has more than the {limit:,} codes that this request can take")
    if reason == scheduler.HANDLE_ALTERED:
        raise StageError(400, _ALTERED)
