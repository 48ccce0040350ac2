"""For each connector, how it is configured and what of its transport, service or device is scripted.

It imports no engine at the top, so that the manual's table can be checked against it.
"""

import functools
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from kv_patches.runtime import ASCEND, VLLM
from kv_patches.runtime.engines import Engine
from tools.connectors import registered_in

_VLLM = "vllm.distributed.kv_transfer.kv_connector.v1"
_ASCEND = "vllm_ascend.distributed.kv_transfer"
PAIR = ("kv_producer", "kv_consumer")
_HOST = "127.0.0.1"

LAST_STEP, QUIET, FAILING = 0, 1, 3
"""The seeds of three schedules that every row has. In the first, a request is preempted in its last step.
The second has room for all, and no abort or failure. In the third, a long prompt's load always fails."""


@dataclass(frozen=True)
class Row:
    engine: Engine
    name: str
    """As it is registered."""
    mode: str = ""
    package: str | None = None
    """What its scheduler half needs besides the engine."""
    module: str | None = None
    """For one that its package offers, and no engine registers."""
    roles: tuple[str, ...] = ("kv_both",)
    extra: Callable = lambda role: {}
    """Its `kv_connector_extra_config`."""
    setup: dict = field(default_factory=dict)
    add_groups: Callable = lambda cache_config: None
    """Adds its own cache groups to the scheduler's. The model uses only the first."""
    blocks: Callable = lambda blocks: blocks
    """The pool that gives the first group so many blocks."""
    scheduler: str = "default"
    """Which of vllm-ascend's it runs with."""
    short_by: tuple[int, ...] = (0, 1, 3)
    """How many tokens a prompt may lack to fill its last block."""
    params: Callable = lambda role, name, tokens, blocks: None
    """A request's `kv_transfer_params`."""
    id_prefix: str = ""
    """What its router writes into a request's id."""
    before_import: Callable = lambda: None
    build: Callable = lambda run, create, config: create()
    """Calls `create` for the scheduler half, and scripts what that talks to."""
    loads: Callable | None = None
    """The requests whose loads a step's metadata starts. Without it, a load starts in its first step."""
    sends: Callable = lambda metadata: ()
    """The requests of which a step's forward pass sends the last part."""
    hands_off: bool = False
    """The blocks that it keeps of a finished request must hold the prompt."""
    ends_jobs: Callable | None = None
    """A rank's metadata when it has ended the jobs of a step's, if the connector counts those."""
    failing: float = 0.3
    """The share of its loads that fail. It is higher where loads are rare."""
    never_loads: bool = False
    own_fault: str | None = None
    """A pattern for what the connector gets wrong on stock too, and no patch mends."""

    @property
    def title(self):
        return f"{self.name} {self.mode}".strip()


def _scripted(module, **parts):
    return mock.patch.multiple(importlib.import_module(module), **parts)


# What the routers send.


def _pulled(role, name, tokens, blocks, groups=True):
    """The prefill server is asked first, and its answer goes to the decode server."""
    if role == "kv_producer":
        return {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": name}
    table = list(range(1, blocks + 1))
    return {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "transfer_id": name,
        "remote_engine_id": "prefill",
        "remote_request_id": name,
        "remote_host": _HOST,
        "remote_port": 1,
        "remote_block_ids": [table] if groups else table,
        "remote_num_prompt_tokens": tokens,
        "remote_bootstrap_addr": f"http://{_HOST}:1",
        "tp_size": 1,
        "remote_ptp_size": 1,
        "num_prompt_blocks": blocks,
        "remote_kv_lease_duration": 30,
    }


def _pushed(role, name, tokens, blocks):
    """The decode server is asked first, and tells the proxy where the prefill server is to write."""
    if role == "kv_consumer":
        return {"do_remote_decode": False, "do_remote_prefill": True, "metaserver": f"http://{_HOST}:1"}
    return _pulled("kv_consumer", name, tokens, blocks) | {
        "do_remote_decode": True,
        "do_remote_prefill": False,
        "remote_block_size": [4],
        "remote_cached_tokens": 0,
        "remote_num_computed_tokens": 0,
        "remote_num_external_tokens": tokens,
        "remote_tp_size": 1,
        "remote_pcp_size": 1,
        "remote_dcp_size": 1,
        "remote_worker_addresses": [],
    }


def _for_moriio(role, name, tokens, blocks):
    ports = {"remote_handshake_port": 1, "remote_notify_port": 1}
    flags = {"do_remote_decode": role == "kv_producer", "do_remote_prefill": role == "kv_consumer"}
    kind = importlib.import_module(f"{_VLLM}.moriio.moriio_connector").MoRIIOConnector
    has_groups = hasattr(kind, "request_finished_all_groups")  # From 0.30.
    return _pulled("kv_consumer", name, tokens, blocks, has_groups) | ports | flags


# Transports, services and devices.


def _example(run, create, config):
    connector = create()
    connector._found_match_for_prompt = lambda *prompt: run.stored_tokens > 0
    return connector


def _hidden_states(run, create, config):
    drafts = SimpleNamespace(draft_model_config=config.model_config, num_speculative_tokens=1)
    with mock.patch.dict(vars(config), speculative_config=drafts):
        return create()


def _hf3fs(run, create, config):
    service = mock.Mock(
        batch_key_exists=lambda keys: [at < run.stored_tokens // 4 for at in range(len(keys))]
    )
    process = {"signal": mock.Mock(), "atexit": mock.Mock()}
    with _scripted(f"{_VLLM}.hf3fs.hf3fs_connector", Hf3fsMetadataClient=lambda: service, **process):
        return create()


def _moriio(run, create, config):
    reads = config.kv_transfer_config.kv_connector_extra_config["read_mode"]
    with mock.patch.dict(os.environ, VLLM_MORIIO_CONNECTOR_READ_MODE=str(reads)):  # Up to 0.23.
        connector = create()
    half = connector.connector_scheduler
    half.send_notify_block = half._send_transfer_release = mock.Mock()
    return connector


def _moriio_settings(reads):
    return lambda role: {"read_mode": reads, "handshake_port": 1, "notify_port": 1}


def _umbp(run, create, config):
    store = mock.MagicMock()
    store.create_scheduler_handle().lookup = lambda keys: [
        at < run.stored_tokens // 4 for at in range(len(keys))
    ]
    with _scripted(f"{_VLLM}.umbp.connector", UMBPRuntimeFactory=mock.Mock(build=lambda settings: store)):
        return create()


def _umbp_jobs(metadata):
    data = importlib.import_module(f"{_VLLM}.umbp.data")
    return data.UMBPConnectorWorkerMetadata({metadata.store_event: data.StoreEventResult(1)})


def _lmcache(run, create, config):
    os.environ.update(LMCACHE_CHUNK_SIZE="4", LMCACHE_LOG_LEVEL="ERROR", LMCACHE_TRACK_USAGE="false")
    adapter = importlib.import_module("lmcache.inprocess.integration.vllm.vllm_v1_adapter")
    sys.modules.setdefault("lmcache.integration.vllm.vllm_v1_adapter", adapter)  # Where older vLLMs look.
    services = mock.MagicMock()
    del services.lookup_client.supports_producer_reuse
    services.lookup_client.lookup_cache = lambda lookup_id: run.stored_tokens
    with (
        mock.patch.multiple(
            adapter, LMCacheManager=mock.Mock(return_value=services), VllmServiceFactory=mock.Mock()
        ),
        mock.patch.object(adapter.LMCacheConnectorV1Impl, "_setup_metrics"),
        # The package keeps one config for the whole process.
        mock.patch.object(adapter, "lmcache_get_or_create_config", adapter.LMCacheEngineConfig.from_env),
    ):
        return create()


def _lmcache_loads(metadata):
    return [each.req_id for each in metadata.requests if each.load_spec and each.load_spec.can_load]


def _lmcache_server(run, create, config):
    server = mock.MagicMock(lmcache_tokens_per_chunk=4, check_lookup_result=lambda name: run.stored_tokens)
    with _scripted(
        "lmcache.integration.vllm.lmcache_mp_connector", LMCacheMPSchedulerAdapter=lambda **_: server
    ):
        return create()


def _ucm_libraries():
    """Its wheels' compiled parts are for another Python. They log, count, copy and store."""
    os.environ["UCM_CAPTURE_VLLM_LOG"] = "0"
    for name in ("infra.ucmlogger", "metrics.ucmmetrics", "trans.ucmtrans"):
        sys.modules.setdefault(f"ucm.shared.{name}", mock.MagicMock())


def _ucm(run, create, config):
    store = mock.MagicMock(lookup_on_prefix=lambda keys: min(len(keys), run.stored_tokens // 4) - 1)
    with _scripted(
        "ucm.integration.vllm.ucm_connector",
        UcmConnectorFactoryV1=mock.Mock(create_connector=lambda *settings: store),
        current_platform=mock.Mock(),
        load_launch_metrics_config=lambda settings: None,
    ):
        return create()


def _without_proxy(run, create, config):
    """The decode server's request to the proxy is not sent."""
    connector = create()
    for leaf in vars(connector).get("_connectors", [connector])[:1]:
        vars(leaf.connector_scheduler).update(executor=mock.Mock(), metaserver_client=mock.MagicMock())
        leaf.connector_scheduler.metaserver_client.get_failed_requests = dict
        leaf.connector_scheduler.metaserver_client.post = lambda url, json: mock.MagicMock()
    return connector


def _sfa(run, create, config):
    settings = importlib.import_module("vllm_ascend.ascend_config").init_ascend_config(config)
    is_decode = config.kv_transfer_config.is_kv_consumer
    with mock.patch.object(settings.sparse_kv_offload_config, "enabled", is_decode):
        return _without_proxy(run, create, config)


def _ascend_pull(run, create, config):
    threads = {
        "MooncakeHeartbeatThread": mock.MagicMock(),
        "MooncakeSchedulerRecvingThread": lambda ready: mock.Mock(start=ready.set),
    }
    with _scripted(f"{_ASCEND}.kv_p2p.mooncake.pull_scheduler", **threads):
        connector = create()
    connector.connector_scheduler._sending_thread = mock.Mock(get_and_clear_finished_requests=set)
    return connector


def _ascend_staging(run, create, config):
    """A request is in the host's memory by the time that the connector asks again."""
    listener = mock.Mock(ready_lock=threading.Lock(), ready_request=set(), ready_count={})
    with (
        _scripted(f"{_ASCEND}.kv_p2p.mooncake_d2rh_connector", HostListeningThread=lambda *_: listener),
        mock.patch.dict(vars(config.cache_config)),
    ):
        connector = create()
    # Up to 0.35.0rc1 it skips the base class's __init__, and on vLLM 0.35 its first load dies of that.
    vars(connector).setdefault("_kv_cache_config", connector.connector_scheduler.kv_cache_config)
    connector.connector_scheduler._send_start_pull = lambda name, *_: (
        listener.ready_request.add(name) or b"ACK"
    )
    return connector


def _hisparse_groups(cache_config):
    """The model's group stands for the indexer's. 0.36 renames two managers."""
    caches = importlib.import_module("vllm.v1.kv_cache_interface")
    managers = vars(importlib.import_module("vllm.v1.core.single_type_kv_cache_manager"))
    host = managers.get("HiSparseHostManager") or managers["HiSparseSourceManager"]
    device = managers.get("HiSparseDeviceManager") or managers["HiSparseResidentManager"]
    [own] = cache_config.kv_cache_groups
    [spec], page = own.kv_cache_specs.values(), {"block_size": 4, "page_size": own.page_size_bytes}
    kinds = {
        "host": (caches.ManagerConfig(host, own.manager_config.params), spec),
        "device": (device.config(), caches.HiSparsePageSpec(**page)),
        "hot": (
            managers["HiSparseHotManager"].config(blocks_per_request=1),
            caches.HiSparseHotPageSpec(**page),
        ),
    }
    for name, kind in kinds.items():
        layers = {name: caches.KVCacheLayerConfig(*kind)}
        cache_config.kv_cache_groups.append(
            caches.KVCacheGroup.from_layers(layers, host_resident=name == "host")
        )
    cache_config.hisparse_host_num_blocks = 256


def _hisparse(run, create, config):
    """The scripted layers have no sparse layout from which to estimate what the log reports."""
    with _scripted(f"{_VLLM}.hisparse.connector", get_hisparse_steady_state_concurrency=lambda *configs: 1.0):
        return create()


def _hisparse_copies(metadata):
    copies = metadata.command.page_transfers
    ended = {each.transfer_id: 1 for each in copies}
    return importlib.import_module(f"{_VLLM}.hisparse.connector").HiSparseConnectorWorkerMetadata(
        ended, ended
    )


def _through_the_pool(role, name, tokens, blocks):
    protocol = importlib.import_module(f"{_ASCEND}.pd_pool.metadata").POOL_PD_PROTOCOL
    return _pulled(role, name, tokens, blocks) | {"pool_pd_protocol": protocol}


def _layerwise_pool(run, create, config):
    store = f"{_ASCEND}.kv_pool.ascend_store"
    groups = {"target_groups": [0], "prefix_groups": [0], "stateful": False, "handoff_schema": None}
    with (
        _scripted(f"{store}.lookup_key", get_shared_groups=lambda *configs: groups),
        _scripted(f"{store}.pool_scheduler", resolve_backend=lambda extra: ("memcache", mock.MagicMock())),
    ):
        return create()


def _pool_saves(metadata):
    ended = {each.event_id: 1 for each in metadata.pool.requests if each.event_id is not None}
    module = importlib.import_module(f"{_ASCEND}.kv_pool.ascend_store.pool_scheduler")
    return module.AscendStoreKVConnectorWorkerMetadata(ended)


def _stores_end(module, kind, event):
    def answer(metadata):
        number = getattr(metadata, event)
        return getattr(importlib.import_module(module), kind)({number: 1}) if number >= 0 else None

    return answer


def _offloading_jobs(metadata):
    ended = dict.fromkeys([*metadata.load_jobs, *metadata.store_jobs], 1)
    return importlib.import_module(f"{_VLLM}.offloading.common").OffloadingWorkerMetadata(ended)


def _sizes(role):
    return {side: {"tp_size": 1, "dp_size": 1} for side in ("prefill", "decode")} | {"kv_lease_duration": 30}


def _layerwise_beside_a_cache(role):
    layerwise = {"kv_connector": "MooncakeLayerwiseConnector", "kv_connector_extra_config": _sizes(role)}
    cache = {"kv_connector": "StrictConnector", "kv_connector_module_path": f"{__package__}.strict"}
    return {"connectors": [layerwise | {"kv_role": role}, cache | {"kv_role": "kv_both"}]}


def _last_chunks(metadata):
    return [name for name, each in metadata.requests.items() if each.chunk_finish]


def _host_memory(role):
    return {"cpu_bytes_to_use": 1 << 18}


_PULL = {"roles": PAIR, "params": _pulled, "hands_off": True}
_ASCEND_PULL = {**_PULL, "extra": _sizes, "loads": lambda metadata: metadata.requests}
_PUSH = {"roles": PAIR, "params": _pushed, "extra": _sizes, "build": _without_proxy}
_ZMQ = f"host:{_HOST},handshake:1,notify:1"
_MORIIO = {
    "roles": PAIR,
    "params": _for_moriio,
    "build": _moriio,
    "id_prefix": f"___prefill_addr_{_ZMQ}___decode_addr_{_ZMQ}_{32 * '0'}-",
}
_HISPARSE = {
    "add_groups": _hisparse_groups,
    "blocks": lambda blocks: 2 * blocks,
    "build": _hisparse,
    "ends_jobs": _hisparse_copies,
    "never_loads": True,
}
_UNCACHED = {"prefix_caching": False}

ROWS = (
    Row(VLLM, "DecodeBenchConnector", loads=lambda metadata: metadata.reqs_to_fill),
    Row(VLLM, "PrefillBenchConnector", extra=lambda role: {"uncached_prompt_tokens": 5}, setup=_UNCACHED),
    Row(VLLM, "ExampleConnector", build=_example, setup=_UNCACHED),
    Row(
        VLLM,
        "ExampleHiddenStatesConnector",
        roles=("kv_producer",),
        build=_hidden_states,
        never_loads=True,
    ),
    Row(
        VLLM,
        "HF3FSKVConnector",
        build=_hf3fs,
        loads=lambda metadata: [each.request_id for each in metadata.requests if each.load_block_op],
    ),
    Row(VLLM, "MoRIIOConnector", "read", extra=_moriio_settings(True), hands_off=True, **_MORIIO),
    Row(
        VLLM,
        "MoRIIOConnector",
        "write",
        extra=_moriio_settings(False),
        sends=lambda metadata: metadata.reqs_to_save,
        own_fault="sent a second time",  # From 0.27 the engine itself runs its request again.
        **_MORIIO,
    ),
    Row(VLLM, "HiSparseConnector", **_HISPARSE),
    Row(VLLM, "MooncakePullConnector", **_PULL),
    Row(VLLM, "NixlPushConnector", loads=lambda metadata: metadata.reqs_to_recv, **_PULL),
    Row(
        VLLM,
        "P2pNcclConnector",
        roles=PAIR,
        setup={"v2_runner": False, **_UNCACHED},
        short_by=(0,),
        sends=lambda metadata: [each.request_id for each in metadata.requests],
    ),
    Row(
        VLLM,
        "UMBPStoreConnector",
        extra=lambda role: {"key_namespace": "tests"},
        build=_umbp,
        loads=lambda metadata: metadata.load_requests,
        ends_jobs=_umbp_jobs,
    ),
    Row(
        VLLM,
        "LMCacheConnectorV1",
        package="lmcache",
        build=_lmcache,
        loads=_lmcache_loads,
    ),
    Row(
        VLLM,
        "LMCacheConnectorV1",
        "prefill",
        package="lmcache",
        roles=("kv_producer",),
        extra=lambda role: {"lmcache.enable_pd": True},
        build=_lmcache,
        sends=lambda metadata: [each.req_id for each in metadata.requests if each.is_last_prefill],
        never_loads=True,
    ),
    Row(
        VLLM,
        "LMCacheConnectorV1Dynamic",
        package="lmcache",
        module="lmcache.integration.vllm.lmcache_connector_v1",
        build=_lmcache,
        loads=_lmcache_loads,
    ),
    Row(
        VLLM,
        "LMCacheMPConnector",
        package="lmcache",
        build=_lmcache_server,
        loads=lambda metadata: [e.request_id for e in metadata.requests if e.direction == "RETRIEVE"],
    ),
    Row(ASCEND, "MooncakeConnectorV1", **_ASCEND_PULL),
    Row(ASCEND, "MooncakeHybridConnector", **_ASCEND_PULL),
    Row(ASCEND, "MooncakeConnectorV2", build=_ascend_pull, **_ASCEND_PULL),
    Row(ASCEND, "MooncakePullConnector", build=_ascend_pull, **_ASCEND_PULL),
    Row(ASCEND, "MooncakeD2RHConnectorV1", build=_ascend_staging, **_ASCEND_PULL),
    Row(ASCEND, "HiSparseConnector", **_HISPARSE),
    Row(
        ASCEND,
        "LayerwisePoolConnector",
        roles=PAIR,
        extra=lambda role: {"backend": "memcache", "cache_prefix": "tests", "enable_lookup": False},
        params=_through_the_pool,
        build=_layerwise_pool,
        loads=lambda metadata: [each.request_id for each in metadata.receives],
        ends_jobs=_pool_saves,
    ),
    Row(ASCEND, "MooncakeLayerwiseConnector", sends=_last_chunks, **_PUSH),
    Row(
        ASCEND,
        "MultiConnector",
        sends=lambda metadata: _last_chunks(metadata.metadata[0]),
        **_PUSH | {"extra": _layerwise_beside_a_cache},
    ),
    Row(
        ASCEND,
        "MooncakePushConnector",
        sends=lambda metadata: [
            name
            for name, each in metadata.push_send_requests.items()
            if each.num_computed_tokens + each.num_scheduled_tokens == each.num_prompt_tokens
        ],
        **_PUSH,
    ),
    Row(ASCEND, "SfaRemoteD2HConnector", sends=_last_chunks, **_PUSH | {"build": _sfa}),
    Row(
        ASCEND,
        "OffloadingConnector",
        extra=_host_memory,
        setup={"prefix_caching": True},
        ends_jobs=_offloading_jobs,
    ),
    Row(
        ASCEND,
        "SimpleCPUOffloadConnector",
        extra=_host_memory,
        setup={"prefix_caching": True},
        ends_jobs=_stores_end(
            "vllm.v1.simple_kv_offload.metadata", "SimpleCPUOffloadWorkerMetadata", "store_event"
        ),
    ),
    Row(
        ASCEND,
        "RecomputeCPUOffloadConnector",
        roles=("kv_consumer",),
        extra=_host_memory,
        scheduler="recompute",
        failing=0.8,
        ends_jobs=_stores_end(
            f"{_ASCEND}.kv_pool.recompute_cpu_offload.metadata",
            "RecomputeCPUOffloadWorkerMetadata",
            "preempt_store_event",
        ),
    ),
    Row(
        ASCEND,
        "PreemptOffloadConnector",
        roles=("kv_consumer",),
        extra=_host_memory,
        scheduler="recompute",
        failing=0.8,
        ends_jobs=_stores_end(
            f"{_ASCEND}.kv_pool.kv_offload.preempt_offload.metadata",
            "PreemptOffloadWorkerMetadata",
            "preempt_store_event",
        ),
    ),
    Row(
        ASCEND,
        "UCMConnector",
        package="ucm",
        extra=lambda role: {
            "ucm_connectors": [{"ucm_connector_name": "scripted", "ucm_connector_config": {}}]
        },
        before_import=_ucm_libraries,
        build=_ucm,
    ),
)


@functools.cache
def installed_rows():
    """By title, those that the installed release registers and whose package is there."""
    engine = ASCEND if importlib.util.find_spec(ASCEND.package) else VLLM
    names = registered_in(Path(importlib.util.find_spec(engine.package).origin).parent)
    rows = [row for row in ROWS if row.engine is engine and (row.name in names or row.module)]
    return {row.title: row for row in rows if not row.package or importlib.util.find_spec(row.package)}
