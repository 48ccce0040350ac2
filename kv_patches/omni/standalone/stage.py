"""Takes one stage's config out of its pipeline's.

- The orchestrator sees its only stage as stage 0, with a final output. The engine keeps the real
  id, which connector keys are made from.
- An edge whose connector has an address carries payloads by handle. Any other edge is inline, and
  its connector is cleared; so is the next-stage transform, which the API server then runs itself.
- The input processor stays.
"""

import copy
import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kv_patches.omni.standalone import wire

Config = dict[str, Any]

REAL_ID = "standalone_stage_id"
PAYLOAD_TTL_S = 60
_TRANSFORM = "custom_process_next_stage_input_func"
_NO_HOST = ("", "auto", "*", "0.0.0.0", "::")


@dataclass(frozen=True)
class Stage:
    id: int
    config: Config
    """For the orchestrator."""
    following: Config | None
    """The next stage's config, as the pipeline has it."""
    transform: str | None
    """The model's function that makes the next stage's payload."""
    receives: bool
    """It takes handles."""
    sends: bool
    """It gives handles."""
    modalities: frozenset[str]
    """What the whole pipeline can answer with."""
    hosts: tuple[str, ...]
    """The hosts that the deploy config names."""
    signing_key: str = field(default_factory=secrets.token_hex, repr=False, compare=False)

    @property
    def output_type(self) -> str:
        return self.config["final_output_type"]

    @property
    def makes_audio(self) -> bool:
        return self.following is None and self.output_type == "audio"

    @property
    def max_tokens(self) -> int | None:
        """What the deploy config sets."""
        return self.config.get("default_sampling_params", {}).get("max_tokens")

    def __str__(self) -> str:
        return f"stage {self.id} ({self.config['engine_args']['model_stage']})"


def extract(
    pipeline: Sequence[Config],
    stage_id: int,
    connectors: Mapping[tuple[int, int], Config],
    addressed: Collection[str],
) -> Stage:
    """`connectors` has each edge's `name` and `extra`. `addressed` names those that have an address."""
    by_id = {each["stage_id"]: each for each in pipeline}
    if stage_id not in by_id:
        listed = ", ".join(f"{n} ({each['engine_args'].get('model_stage')})" for n, each in by_id.items())
        raise ValueError(f"--stage-id {stage_id} is not a stage of this pipeline, which has {listed}")
    config, following = copy.deepcopy(by_id[stage_id]), by_id.get(stage_id + 1)
    arguments = config["engine_args"]
    output_type = config.get("final_output_type") or arguments.get("engine_output_type") or "latent"
    transform = arguments.get(_TRANSFORM)

    reachable = {edge: _expanded(spec) for edge, spec in connectors.items() if spec["name"] in addressed}
    incoming = _in_role(reachable.get((stage_id - 1, stage_id)), "receiver")
    outgoing = (
        _in_role(reachable.get((stage_id, stage_id + 1)), "sender") if transform and following else None
    )
    if reason := _obstacle(config, output_type, following, by_handle=bool(incoming or outgoing)):
        raise ValueError(f"--standalone cannot run stage {stage_id}: {reason}")

    if not incoming:
        config.pop("input_connectors", None)
    if not outgoing:
        config.pop("output_connectors", None)
        arguments.pop(_TRANSFORM, None)
    # A model runner starts its connector only if that has a role.
    spec = incoming or outgoing or {"name": "SharedMemoryConnector", "extra": {}}
    edges = {"incoming": incoming, "outgoing": outgoing}
    arguments["stage_connector_spec"] = {**spec, "extra": {**spec["extra"], wire.EDGES: edges}}
    config.update(stage_id=0, engine_input_source=[], final_output=True, final_output_type=output_type)
    config[REAL_ID] = stage_id

    named = (spec["extra"].get(key) for spec in reachable.values() for key in ("host", "sender_host"))
    return Stage(
        id=stage_id,
        config=config,
        following=following,
        transform=transform,
        receives=incoming is not None,
        sends=outgoing is not None,
        modalities=frozenset(filter(None, (each.get("final_output_type") for each in pipeline))),
        hosts=tuple(host for host in named if host and host.lower() not in _NO_HOST and "$" not in host),
    )


def _obstacle(config: Config, output_type: str, following: Config | None, by_handle: bool) -> str | None:
    arguments = config["engine_args"]
    kv_cache = arguments.get("omni_kv_config") or {}
    if "diffusion" in (config.get("stage_type"), (following or {}).get("stage_type")):
        return "it is, or feeds, a diffusion stage"
    if kv_cache.get("need_send_cache") or kv_cache.get("need_recv_cache"):
        return "it shares its KV cache with another stage"
    if config.get("prompt_expand_func"):
        return "it expands each prompt into several requests, which the orchestrator has to join"
    if arguments.get("async_chunk"):
        return "its config fixes async_chunk, and stages pass whole payloads. Set async_chunk: false"
    if config["stage_id"] > 0 and following is None and output_type != "audio":
        return f"it is the last, and its output is {output_type}, not audio"
    if by_handle and (arguments.get("pipeline_parallel_size") or 1) > 1:
        return "vllm-omni's connectors do not work with pipeline parallelism"
    return None


def _expanded(spec: Config) -> Config:
    """With `$VARIABLE` in the address, every server can share one deploy config."""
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
