"""One receiver pulls shards from N senders.

Symptom: a stage with more TP or CFG ranks than the next cannot hand over its shards.
Cause: 0.18 knows one sender. Later releases keep a table of ranks that `get` never reads. All of
them trust the metadata, so a bad port raises and a negative size corrupts the pool's free list.
Rule: the metadata is resolved to one checked address, and that sender alone is asked. Metadata that
cannot be resolved fails its own `get`, with the reason in the log.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import cast

from kv_patches.omni.connectors.engine_names import (
    MANY_SENDERS_UPSTREAM,
    PACKAGE,
    TE,
    TRANSFER_ENGINE,
    Get,
    GetResult,
    Metadata,
    TransferEngineConnector,
)
from kv_patches.omni.connectors.metadata import Malformed, resolve, whole_number
from kv_patches.runtime import (
    OMNI,
    Cure,
    Forwarder,
    Hook,
    Intervention,
    Patch,
    Side,
    defines,
    logger,
    members,
    own_class,
    wrap,
)

KV_RANK_PORT_STRIDE = 16
_INITIALIZATION = f"{PACKAGE}.utils.initialization"

REFUSED = Intervention("omni_malformed_metadata", "Transfer-engine gets refused for their metadata")


_AskSize = Callable[[TransferEngineConnector, str, str, int], Metadata | None]

# Either is enough, so that a build which has renamed the other is refused, and not taken for 0.18.
_KNOWS_RANKS = defines(f"{TRANSFER_ENGINE}:{TE}._query_metadata_at") | defines(
    f"{TRANSFER_ENGINE}:{TE}._sender_endpoints"
)
_SEAMS = members(
    TE, "get(from_stage, to_stage, get_key, metadata)", "_make_key(key, from_stage, to_stage)", "_closed"
)


def _get(
    ask_size: _AskSize,
    inner: Get,
    connector: TransferEngineConnector,
    from_stage: str,
    to_stage: str,
    get_key: str,
    metadata: object = None,
) -> GetResult:
    if connector._closed or metadata is None or (isinstance(metadata, dict) and not metadata):
        return inner(from_stage, to_stage, get_key, metadata)
    try:
        source = resolve(metadata, connector._sender_endpoints)
        if "data_size" not in source:
            pool_key = connector._make_key(get_key, from_stage, to_stage)
            answer = ask_size(connector, pool_key, source["source_host"], source["source_port"])
            if answer is None:
                return None
            source = resolve(source | answer, {})
    except Malformed as reason:
        REFUSED.record("%r", get_key)
        logger.error("kv-patches: get(%r) failed on its metadata: %s", get_key, reason)
        return None
    return inner(from_stage, to_stage, get_key, source)


# Releases with a table of ranks.


def _check_rank(
    inner: Callable[[str, int, int | None], None],
    _connector: TransferEngineConnector,
    sender_host: str,
    sender_zmq_port: int,
    sender_rank: object = None,
) -> None:
    inner(
        sender_host,
        sender_zmq_port,
        None if sender_rank is None else whole_number("sender_rank", sender_rank),
    )


def _ask_at(connector: TransferEngineConnector, pool_key: str, host: str, port: int) -> Metadata | None:
    return connector._query_metadata_at(pool_key, host, port)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, TE), "update_sender_info", _check_rank)
    wrap(own_class(module, TE), "get", functools.partial(_get, _ask_at))


# 0.18, which knows one sender. It gets the table under upstream's name.


def _add_table(inner: Callable[[], None], connector: TransferEngineConnector) -> None:
    connector._sender_endpoints = {}
    inner()


def _register_rank(
    inner: Callable[[str, int], None],
    connector: TransferEngineConnector,
    sender_host: str,
    sender_zmq_port: int,
    sender_rank: object = None,
) -> None:
    if sender_rank is None:
        inner(sender_host, sender_zmq_port)
        return
    connector._sender_endpoints[whole_number("sender_rank", sender_rank)] = (sender_host, sender_zmq_port)
    logger.info("kv-patches: sender rank %r is at %r, port %r", sender_rank, sender_host, sender_zmq_port)


class _WithDefaultSender(Forwarder):
    """A connector as it would be with another default sender. Threads share the real one."""

    def __init__(self, connector: TransferEngineConnector, host: str, port: int) -> None:
        super().__init__(connector)
        self.sender_host, self.sender_zmq_port = host, port


def _ask_as_default(
    connector: TransferEngineConnector, pool_key: str, host: str, port: int
) -> Metadata | None:
    stand_in = cast(TransferEngineConnector, _WithDefaultSender(connector, host, port))
    return type(connector)._query_metadata_from_sender(stand_in, pool_key)


def _apply_to_one_sender(module: ModuleType) -> None:
    wrap(own_class(module, TE), "__init__", _add_table)
    wrap(own_class(module, TE), "update_sender_info", _register_rank)
    wrap(own_class(module, TE), "get", functools.partial(_get, _ask_as_default))


def _define_stride(module: ModuleType) -> None:
    vars(module)["KV_RANK_PORT_STRIDE"] = KV_RANK_PORT_STRIDE


PATCH = Patch(
    name="omni.many-senders",
    symptom="A receiver cannot pull shards from the ranks of a wider stage, and bad metadata breaks it",
    upstream=(Cure(MANY_SENDERS_UPSTREAM),),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(
        Hook(
            TRANSFER_ENGINE,
            _apply,
            _SEAMS
            + members(
                TE,
                "update_sender_info(sender_host, sender_zmq_port, sender_rank)",
                "_query_metadata_at(get_key, host, port)",
                "_sender_endpoints",
            ),
            when=_KNOWS_RANKS,
        ),
        Hook(
            TRANSFER_ENGINE,
            _apply_to_one_sender,
            _SEAMS
            + members(
                TE,
                "__init__(...)",
                "update_sender_info(sender_host, sender_zmq_port)",
                "_query_metadata_from_sender(get_key)",
                "sender_host",
                "sender_zmq_port",
            ),
            when=~_KNOWS_RANKS,
        ),
        Hook(_INITIALIZATION, _define_stride, (), when=~defines(f"{_INITIALIZATION}:KV_RANK_PORT_STRIDE")),
    ),
    messages=(
        "update_sender_info() got an unexpected keyword argument 'sender_rank'",
        "partial metadata missing source_host/source_port, cannot resolve data_size",
        "Skipping get for ...: data_size is 0",
    ),
    connector=TE,
    cause="The receiver knows only one sender, and trusts a payload's metadata",
    side=Side.RECEIVER,
)
