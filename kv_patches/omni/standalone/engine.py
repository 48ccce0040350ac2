"""Makes vllm-omni's engine run one stage, and follows each request through it."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kv_patches.engine.added_fields import SENDS, SIGNING_KEY, WITHDRAW_PAYLOAD
from kv_patches.omni.standalone import releases
from kv_patches.omni.standalone.protocols import OmniClient, OmniEngine, OmniRequestOutput, OmniRequestOutputs
from kv_patches.omni.standalone.senders import AllowedSenders
from kv_patches.omni.standalone.stage import Config, Stage, extract
from kv_patches.runtime import Inner, Intervention, logger, state_of, wrap

DISCARD_LIMIT_S = 60
DISCARDED_PAYLOADS = Intervention(
    "omni_discarded_payloads", "Payloads dropped because their request was gone"
)


@dataclass
class Run:
    """One request to the stage. Calls of `generate` inside `with run.current()` belong to it."""

    feeds_next_stage: bool
    gives_handle: bool = False
    max_tokens: int | None = None
    adjust: Callable[[Any], Any] | None = None
    """Makes the request's sampling parameters of those that its handler has made."""
    passed_on: Config = field(default_factory=dict)
    """The options for the later stages."""
    handle: Config | None = None
    """Set before the last output is yielded."""
    prompt: object = field(default=None, repr=False)
    engine_id: str | None = None
    """The request's id in the engine, once it has been submitted."""

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Run | None] = ContextVar("stage_run", default=None)


def standalone_of(engine: OmniEngine) -> "Standalone | None":
    return found if (found := state_of(engine, Standalone)).is_on else None


def of_client(client: OmniClient) -> "Standalone | None":
    return standalone_of(client.engine) if releases.has_engine(client) else None


def start(
    inner: Inner[None],
    engine: OmniEngine,
    *,
    standalone: bool = False,
    allowed_senders: Sequence[str] = (),
    **options: Any,
) -> None:
    if not standalone:
        return inner(**options)
    if type(engine).__name__ == "DuplexOmniEngine":
        raise ValueError("--standalone cannot serve duplex sessions. Set session_mode: turn")
    resolve = partial(state_of(engine, Standalone).resolve, options.pop("stage_id"), allowed_senders)
    with wrap(engine, "_resolve_stage_configs", resolve):
        return inner(**options)


def plan(inner: Inner[object], runtime: Any, omni_transfer_config: object) -> object:
    """Hides the pipeline's connector config, which would give a standalone stage those of stage 0."""
    alone = any(map(releases.engine_arguments, runtime._stage_configs))
    return inner(None if alone else omni_transfer_config)


def override(inner: Inner[Config], stage_config: Config) -> Config:
    own = releases.engine_arguments(stage_config)
    kept = {name: value for name, value in inner(stage_config).items() if name not in own}
    return kept | {name: value for name, value in own.items() if value is not None}


class Standalone:
    """The part of an AsyncOmniEngine that knows that it runs one stage."""

    stage: Stage
    senders: AllowedSenders

    def __init__(self, engine: OmniEngine) -> None:
        self._engine, self.is_on = engine, False
        self._discards: set[asyncio.Task[None]] = set()

    def resolve(
        self, stage_id: int, allowed_senders: Sequence[str], inner: Inner[Any], model: str, kwargs: Config
    ) -> tuple[str, list[object]]:
        from vllm_omni.config.stage_config import resolve_deploy_yaml
        from vllm_omni.distributed.omni_connectors.utils.config import TRANSFER_ENGINE_CONNECTOR_NAMES
        from vllm_omni.engine.stage_runtime import load_omni_transfer_config_for_model

        chunked = kwargs.get("async_chunk")
        path, pipeline = inner(model, {**kwargs, "async_chunk": False})
        if chunked is None and path and os.path.isfile(path):
            deploy = resolve_deploy_yaml(path)
            chunked = deploy.get("async_chunk", "stages" in deploy)
        if chunked:
            logger.warning(
                "kv-patches: async_chunk is set, but standalone stages pass whole payloads, "
                "so it is off on this server. Audio starts once the previous stage has finished."
            )
        transfer = load_omni_transfer_config_for_model(model, path)
        connectors = {
            (int(source), int(target)): {"name": spec.name, "extra": spec.extra}
            for (source, target), spec in (transfer.connectors if transfer else {}).items()
        }
        stages = [releases.read(each) for each in pipeline]
        # vllm-omni's NIXL connector cannot say where it listens.
        stage = extract(stages, stage_id, connectors, TRANSFER_ENGINE_CONNECTOR_NAMES - {"NixlConnector"})
        self.stage, self.is_on = stage, True
        if stage.config.use_v2_model_runner:
            logger.warning(
                "kv-patches: model_runner is v2, which passes no whole payloads, so this server uses v1."
            )
        self.senders = AllowedSenders.parse([*allowed_senders, *stage.hosts])
        logger.info(
            "kv-patches: running %s standalone; it takes %s and gives %s",
            stage,
            "handles or inline codes" if stage.receives else "inline codes" if stage.id else "prompts",
            "handles" if stage.sends else "inline codes" if stage.following else stage.output_type,
        )
        return path, [releases.alone(pipeline[stages.index(stage.config)], stage)]

    def generate(self, inner: Inner[OmniRequestOutputs], prompt: object) -> AsyncIterator[OmniRequestOutput]:
        if self.stage.id == 0 and self.stage.following is None:
            return inner(prompt)
        run = _current.get()
        if run is None:
            if self.stage.id > 0:
                raise ValueError(f"this server runs {self.stage} alone, and only POST /v1/stage/run feeds it")
            run = Run(feeds_next_stage=True)
        run.prompt = prompt
        # The run stands in for its prompt as far as `submit`, where the request has its final id.
        return self._follow(run, inner(run, output_modalities=None))

    def submit(self, inner: Inner[Any], **kwargs: Any) -> object:
        from vllm_omni.engine.async_omni_engine import apply_omni_final_stage_metadata
        from vllm_omni.engine.orchestrator import build_engine_core_request_from_tokens

        run = kwargs.get("prompt")
        if not isinstance(run, Run):
            return inner(**kwargs)
        request_id, prompt = kwargs["request_id"], run.prompt
        params = self._sampling_params(run, kwargs["sampling_params_list"][0])
        if self.stage.id > 0:
            # As the orchestrator builds it: no tokenizer, so neither a "generate" task nor an EOS.
            prompt = request = build_engine_core_request_from_tokens(request_id, prompt, params)
            request.external_req_id = request_id
        message = inner(**{**kwargs, "prompt": prompt, "sampling_params_list": [params]})
        if run.feeds_next_stage:
            # A runner that takes a request to end here skips `postprocess()` and makes no payload.
            message.prompt = apply_omni_final_stage_metadata(message.prompt, self.stage.id + 1)
        run.engine_id = request_id
        return message

    def _sampling_params(self, run: Run, given: Any) -> object:
        import msgspec
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        params = (run.adjust(given) if run.adjust else given).clone()
        own = {SENDS: run.gives_handle, SIGNING_KEY: self.stage.signing_key}
        params.extra_args = {**(params.extra_args or {}), **own}
        if run.max_tokens is not None:
            params.max_tokens, params.min_tokens = run.max_tokens, min(params.min_tokens, run.max_tokens)
        # Values that the engine cannot decode would end its input thread.
        try:
            MsgpackDecoder(type(params)).decode(MsgpackEncoder().encode(params))
        except (msgspec.MsgspecError, OverflowError) as error:
            raise ValueError(f"invalid sampling parameters: {error}") from error
        return params

    async def _follow(self, run: Run, outputs: OmniRequestOutputs) -> AsyncIterator[OmniRequestOutput]:
        try:
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    if run.gives_handle and output.finished:
                        self._hand_over(run, releases.stage_output(output))
                    yield output
        finally:
            if run.gives_handle and run.engine_id and run.handle is None:
                task = asyncio.ensure_future(self._discard(run.engine_id))
                self._discards.add(task)
                task.add_done_callback(self._discards.discard)

    def _hand_over(self, run: Run, output: OmniRequestOutput) -> None:
        from kv_patches.omni.standalone import handoff

        # The parameters may be a KV connector's, which go to the client as they are.
        if "source_port" in (output.kv_transfer_params or ()):
            handle = handoff.handle(self.stage, run.prompt, output).as_sent()
            options = {"options": run.passed_on} if run.passed_on else {}
            run.handle = output.kv_transfer_params = handle | options

    async def _discard(self, engine_id: str) -> None:
        DISCARDED_PAYLOADS.record("request %r ended without a handle", engine_id)
        try:
            await self._engine.collective_rpc_async(WITHDRAW_PAYLOAD, DISCARD_LIMIT_S, (engine_id,))
        except (RuntimeError, TimeoutError) as error:
            logger.warning("kv-patches: the payload of %r stays until it expires: %r", engine_id, error)
