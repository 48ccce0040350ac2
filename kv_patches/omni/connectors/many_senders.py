"""One receiver pulls shards from N senders.

Symptom: a stage with more TP or CFG ranks than the next cannot hand over its shards.
Cause: 0.18 knows one sender. Later releases keep a table of ranks that `get` never reads. All of
them trust the metadata, so a bad port raises and a negative size corrupts the pool's free list.
Rule: the metadata is resolved to one checked address, and that sender alone is asked. Metadata that
cannot be resolved fails its own `get`, with the reason in the log.
"""

from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.connectors.metadata import Malformed, resolve, whole_number
from kv_patches.omni.connectors.places import MANY_SENDERS_UPSTREAM, PACKAGE, TE, TRANSFER_ENGINE, attached
from kv_patches.runtime import OMNI, Hook, Intervention, Patch, defines, logger, own_class, with_arguments

KV_RANK_PORT_STRIDE = 16
_INITIALIZATION = f"{PACKAGE}.utils.initialization"

REFUSED = Intervention("omni_malformed_metadata", "Transfer-engine gets refused for their metadata")


def _ranks(connector: Any) -> dict[int, tuple[str, int]]:
    return attached(connector, "_sender_endpoints", dict)


@with_arguments
def _update_sender_info(
    wrapped: Any, connector: Any, sender_host: str, sender_zmq_port: int, sender_rank: int | None = None
) -> None:
    if sender_rank is None:
        wrapped(sender_host, sender_zmq_port)
        return
    _ranks(connector)[whole_number("sender_rank", sender_rank)] = (sender_host, sender_zmq_port)
    logger.info("kv-patches: sender rank %r is at %r, port %r", sender_rank, sender_host, sender_zmq_port)


class _AimedAt:
    """A connector as it would be with another default sender. Threads share the real one."""

    def __init__(self, connector: Any, host: str, port: int) -> None:
        self._connector, self.sender_host, self.sender_zmq_port = connector, host, port

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connector, name)


def _ask_size(connector: Any, pool_key: str, host: str, port: int) -> dict[str, Any] | None:
    if hasattr(connector, "_query_metadata_at"):
        return connector._query_metadata_at(pool_key, host, port)
    return type(connector)._query_metadata_from_sender(_AimedAt(connector, host, port), pool_key)


@with_arguments
def _get(
    wrapped: Any, connector: Any, from_stage: str, to_stage: str, get_key: str, metadata: Any = None
) -> Any:
    if connector._closed or metadata is None or (isinstance(metadata, dict) and not metadata):
        return wrapped(from_stage, to_stage, get_key, metadata)
    try:
        source = resolve(metadata, _ranks(connector))
        if "data_size" not in source:
            pool_key = connector._make_key(get_key, from_stage, to_stage)
            answer = _ask_size(connector, pool_key, source["source_host"], source["source_port"])
            if answer is None:
                return None
            source = resolve(answer, {})
    except Malformed as reason:
        REFUSED.record("%r", get_key)
        logger.error("kv-patches: get(%r) failed on its metadata: %s", get_key, reason)
        return None
    return wrapped(from_stage, to_stage, get_key, source)


def _apply(module: ModuleType) -> None:
    connector = own_class(module, TE)
    wrapt.wrap_function_wrapper(connector, "update_sender_info", _update_sender_info)
    wrapt.wrap_function_wrapper(connector, "get", _get)


def _define_stride(module: ModuleType) -> None:
    vars(module)["KV_RANK_PORT_STRIDE"] = KV_RANK_PORT_STRIDE


PATCH = Patch(
    name="omni.many-senders",
    symptom="A receiver cannot pull shards from the ranks of a wider stage, and bad metadata breaks it",
    upstream=(MANY_SENDERS_UPSTREAM,),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(
        Hook(
            TRANSFER_ENGINE,
            _apply,
            seams=(
                f"{TE}.get(from_stage, to_stage, get_key, metadata)",
                f"{TE}.update_sender_info(sender_host, sender_zmq_port)",
                f"{TE}._query_metadata_at(get_key, host, port) | {TE}._query_metadata_from_sender(get_key)",
                f"{TE}._make_key(key, from_stage, to_stage)",
                f"{TE}._closed",
                f"{TE}.sender_host",
                f"{TE}.sender_zmq_port",
            ),
        ),
        Hook(_INITIALIZATION, _define_stride, (), when=~defines(f"{_INITIALIZATION}:KV_RANK_PORT_STRIDE")),
    ),
    messages=(
        "update_sender_info() got an unexpected keyword argument 'sender_rank'",
        "partial metadata missing source_host/source_port, cannot resolve data_size",
        "data_size is 0",
    ),
)
