"""Takes one stage out of its pipeline.

- The orchestrator sees its only stage as stage 0. The engine keeps the real id, which connector keys
  are made from.
- An edge whose connector has an address carries payloads by handle. Any other edge is inline, and
  its connector is cleared; so is the next-stage transform, which the API server then runs itself.
- The input processor stays, and so do the settings in an edge's `extra`, which the models read.
- The stage runs on the V1 model runner, since V2 passes only chunks from one stage to the next.
"""

import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kv_patches.engine.added_fields import STANDALONE

Config = dict[str, Any]

PAYLOAD_TTL_S = 60
TRANSFORM = "custom_process_next_stage_input_func"
_ADDRESSING = ("role", "host", "zmq_port")
_NO_HOST = ("", "auto", "*", "0.0.0.0", "::")


@dataclass(frozen=True)
class PipelineStage:
    """What the pipeline and its deploy config say of a stage, under the engine's names. None if unset."""

    stage_id: int
    stage_type: str | None
    model_arch: str | None
    model_stage: str | None
    worker_type: str | None
    final_output_type: str | None
    engine_output_type: str | None
    requires_multimodal_data: bool | None
    custom_process_input_func: str | None
    custom_process_next_stage_input_func: str | None
    """The stage's transform: the model's function that makes the next stage's payload."""
    default_sampling_params: Config | None
    omni_kv_config: Config | None
    prompt_expand_func: str | None
    async_chunk: bool | None
    pipeline_parallel_size: int | None
    use_v2_model_runner: bool | None
    bypass_without_modalities: Sequence[str] | None


@dataclass(frozen=True)
class Stage:
    config: PipelineStage
    following: PipelineStage | None
    num_stages: int
    settings: Config
    """What the model and its transform read in the `extra` of an edge."""
    engine_arguments: Mapping[str, object]
    """The engine arguments that differ from the pipeline's. None removes an argument."""
    receives: bool
    """Whether its input comes by handle."""
    sends: bool
    """Whether its output leaves by handle."""
    modalities: frozenset[str]
    """What the whole pipeline can answer with."""
    hosts: tuple[str, ...]
    """The hosts that the deploy config names."""
    signing_key: str = field(default_factory=secrets.token_hex, repr=False, compare=False)

    @property
    def id(self) -> int:
        return self.config.stage_id

    @property
    def output_type(self) -> str:
        return self.config.final_output_type or self.config.engine_output_type or "latent"

    @property
    def makes_audio(self) -> bool:
        return self.following is None and self.output_type == "audio"

    @property
    def chats(self) -> bool:
        return self.id == 0 and self.following is not None and self.output_type == "text"

    def __str__(self) -> str:
        return f"stage {self.id} ({self.config.model_stage})"


def extract(
    pipeline: Sequence[PipelineStage],
    stage_id: int,
    connectors: Mapping[tuple[int, int], Config],
    addressed: Collection[str],
) -> Stage:
    """`connectors` has each edge's `name` and `extra`. `addressed` names those that have an address."""
    by_id = {each.stage_id: each for each in pipeline}
    if stage_id not in by_id:
        listed = ", ".join(f"{each.stage_id} ({each.model_stage})" for each in pipeline)
        raise ValueError(f"--stage-id {stage_id} is not a stage of this pipeline, which has {listed}")
    config, following = by_id[stage_id], by_id.get(stage_id + 1)

    reachable = {edge: _expanded(spec) for edge, spec in connectors.items() if spec["name"] in addressed}
    incoming = _in_role(reachable.get((stage_id - 1, stage_id)), "receiver")
    has_payloads = (transform := config.custom_process_next_stage_input_func) and following
    outgoing = _in_role(reachable.get((stage_id, stage_id + 1)), "sender") if has_payloads else None
    if reason := _obstacle(config, following, by_handle=bool(incoming or outgoing)):
        raise ValueError(f"--standalone cannot run stage {stage_id}: {reason}")

    settings = _settings(stage_id, connectors)
    # A model runner starts its connector only if that has a role.
    used = incoming or outgoing
    role = {"role": used["extra"]["role"]} if used else {}
    edges = {"incoming": incoming, "outgoing": outgoing}
    named = (spec["extra"].get(key) for spec in reachable.values() for key in ("host", "sender_host"))
    return Stage(
        config=config,
        following=following,
        num_stages=len(pipeline),
        settings=settings,
        engine_arguments={
            "stage_id": stage_id,
            "stage_connector_spec": {
                "name": used["name"] if used else "SharedMemoryConnector",
                "extra": {**settings, **role, STANDALONE: edges},
            },
            TRANSFORM: transform if outgoing else None,
            "use_v2_model_runner": None,
        },
        receives=incoming is not None,
        sends=outgoing is not None,
        modalities=frozenset(filter(None, (each.final_output_type for each in pipeline))),
        hosts=tuple(host for host in named if host and host.lower() not in _NO_HOST and "$" not in host),
    )


def _settings(stage_id: int, connectors: Mapping[tuple[int, int], Config]) -> Config:
    """vllm-omni gives a stage the `extra` of its incoming edge, or else that of its outgoing one."""
    into = [spec for (_, target), spec in connectors.items() if target == stage_id]
    out_of = [spec for (source, _), spec in connectors.items() if source == stage_id]
    extra: Config = next((spec["extra"] for spec in into + out_of), {})
    return {name: value for name, value in extra.items() if name not in _ADDRESSING}


def _obstacle(config: PipelineStage, following: PipelineStage | None, by_handle: bool) -> str | None:
    if "diffusion" in (config.stage_type, following and following.stage_type):
        return "it is, or feeds, a diffusion stage"
    if any(map((config.omni_kv_config or {}).get, ("need_send_cache", "need_recv_cache"))):
        return "it shares its KV cache with another stage"
    if config.prompt_expand_func:
        return "it expands each prompt into several requests, which the orchestrator has to join"
    if config.bypass_without_modalities:
        return "the orchestrator sends some requests past it, to the next stage"
    if config.async_chunk:
        return "its config fixes async_chunk, and stages pass whole payloads. Set async_chunk: false"
    if config.stage_id > 0 and following is None and (output := config.final_output_type) != "audio":
        return f"it is the last, and its output is {output}, not audio"
    if by_handle and (config.pipeline_parallel_size or 1) > 1:
        return "vllm-omni's connectors do not work with pipeline parallelism"
    return None


def _expanded(spec: Config) -> Config:
    """Expands `$VARIABLE` in a connector's address, so that every server can share one deploy config."""
    extra = dict(spec["extra"])
    for key in extra.keys() & {"host", "sender_host", "zmq_port"}:
        extra[key] = extra[key] and os.path.expandvars(str(extra[key])).strip()
    return {"name": spec["name"], "extra": extra}


def _in_role(spec: Config | None, role: str) -> Config | None:
    if spec is None:
        return None
    extra = {"buffer_ttl_seconds": PAYLOAD_TTL_S, **spec["extra"], "role": role}
    # A receiver listens on no port, and each handle tells it who its sender is.
    port = extra.pop("zmq_port", None) or "50051"
    if "$" in (extra.get("host") or ""):
        raise ValueError(f"the connector's host is {extra['host']!r}, and that variable is not set")
    if role == "sender":
        if not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError(f"the outgoing connector's zmq_port is {port!r}, which is not a port")
        extra["zmq_port"] = int(port)
    return {"name": spec["name"], "extra": extra}
