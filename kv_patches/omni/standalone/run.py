"""Runs one checked body of `POST /v1/stage/run` on the stage."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec
import soundfile
import torch
from fastapi.responses import JSONResponse, Response
from vllm.sampling_params import RequestOutputKind
from vllm_omni.engine import serialization
from vllm_omni.entrypoints.openai.protocol.audio import CreateAudio

from kv_patches.engine.added_fields import HANDLE, INPUT_LIMIT, MODEL_FAILED
from kv_patches.omni.standalone import handoff, models, releases, scheduler, signatures
from kv_patches.omni.standalone.bodies import (
    NO_CLONING,
    AudioOptions,
    DownstreamRequest,
    EntryRequest,
    Handle,
    StageError,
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

        unlimited = self._max_tokens is None and body.max_new_tokens is None
        run = self._run(body.max_tokens or (DEFAULT_MAX_TOKENS if unlimited else None))
        with run.current():
            _, outputs, _ = await self._speech._prepare_speech_generation(body, request_id)
        releases.forget_speech_request(self._speech, request_id)
        # The handler may only now have read a voice that another server has stored.
        self._check_voice(body)
        output = await _last(outputs, None, None)
        return await self._reply(run, output, _merged(AudioOptions(), body), request_id)

    async def downstream(self, body: DownstreamRequest, request_id: str) -> Response:
        self._check_mode(body.output_mode or "final")
        # A vocoder generates no tokens, so there max_tokens bounds the codes that it decodes.
        limit = min(self._longest, body.max_tokens) if self._decodes and body.max_tokens else self._longest
        params = self._client.default_sampling_params_list[0].clone()
        params.output_kind = RequestOutputKind.FINAL_ONLY
        if handle := body.kv_transfer_params:
            prompt, options = await self._by_handle(handle, limit), handle.options
            sender = handle.model_dump(include={"source_host", "source_port", "remote_request_id"})
            # A vocoder's prompt is its payload, so there an address alone is a whole handle.
            if not (self._decodes and handle.is_only_an_address()):
                sender |= {"signature": handle.signature or "", "digest": handle.digest()}
            params.extra_args = {**(params.extra_args or {}), HANDLE: sender, INPUT_LIMIT: limit}
        elif body.stage_output:
            prompt, options = self._inline(body.stage_output.codes, limit), body.stage_output.options
        else:
            raise StageError(
                400, f"{self.stage} needs the previous stage's stage_output or kv_transfer_params"
            )

        run = self._run(body.max_tokens or self._max_tokens or DEFAULT_MAX_TOKENS)
        with run.current():
            outputs = self._client.generate(prompt, request_id=request_id, sampling_params_list=[params])
        output = await _last(outputs, handle, limit)
        return await self._reply(run, output, _merged(options, body), request_id)

    def _run(self, max_tokens: int | None) -> Run:
        return Run(self.stage.following is not None, self.stage.sends, max_tokens)

    def _check_voice(self, body: EntryRequest) -> None:
        if (body.voice or "").lower() in releases.cloned_voices(self._speech):
            raise StageError(400, f"{NO_CLONING} (voice {body.voice!r})")

    def _check_mode(self, mode: str) -> None:
        if mode == "final" and not self.stage.makes_audio:
            raise StageError(400, f'{self.stage} makes no audio: ask it for "output_mode": "intermediate"')
        if mode == "intermediate" and self.stage.following is None:
            raise StageError(400, f'{self.stage} is the last, so it has no "intermediate" output')

    def _inline(self, codes: list[int], limit: int) -> OmniPrompt:
        if not (wanted := models.input_of(self.stage.config)).takes_codes:
            raise StageError(400, f"{self.stage} needs hidden states or text, which only a handle can bring")
        # An autoregressive model's ids index its embeddings, whether or not it has a tokenizer.
        size = wanted.codebook_size if self._decodes else self._client.model_config.get_vocab_size()
        self._check_fit(len(codes), max(codes), limit, size)
        if len(codes) % wanted.codebooks:
            raise StageError(
                400, f"the model takes whole frames of {wanted.codebooks} codes, not {len(codes):,}"
            )
        # Some models read the prompt, and some the payload that a connector would have brought.
        payload = {"codes": {"audio": torch.tensor(codes)}, "meta": {"finished": torch.tensor(True)}}
        return {"prompt_token_ids": codes, "additional_information": payload}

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
        self, run: Run, output: OmniRequestOutput, options: AudioOptions, request_id: str
    ) -> Response:
        if self.stage.makes_audio:
            audio = await asyncio.to_thread(self._audio, output.multimodal_output, options)
            return Response(audio.audio_data, media_type=audio.media_type)

        frames = self._frames(run, output)
        stage_output: dict[str, Any] = {"codes": {"audio": frames}} if frames else {}
        reply = {"request_id": request_id, "stage_output": stage_output, "finished": True}
        if run.handle:
            reply["kv_transfer_params"] = output.kv_transfer_params
        elif not frames:
            raise StageError(500, f"{self.stage} made no codes, and has no connector to send anything else")
        if passed_on := options.model_dump(exclude_none=True):
            stage_output["options"] = passed_on
            if run.handle:
                output.kv_transfer_params["options"] = passed_on
        return JSONResponse(reply)

    def _frames(self, run: Run, output: OmniRequestOutput) -> list[list[int]]:
        try:
            return handoff.frames(self.stage, releases.stage_output(output))
        except Exception as error:
            # A model's transform may need the worker, where it has made the handle's payload.
            if run.handle:
                logger.debug("kv-patches: %s gives no codes beside its handle: %r", self.stage, error)
                return []
            raise RuntimeError(f"the transform of {self.stage} failed: {error!r}") from error

    def _audio(self, produced: Mapping[str, Any], options: AudioOptions) -> Any:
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


def _merged(earlier: AudioOptions, later: AudioOptions) -> AudioOptions:
    given = later.model_dump(include=set(AudioOptions.model_fields), exclude_none=True)
    return AudioOptions(**earlier.model_dump() | given)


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
