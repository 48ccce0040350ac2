"""One receiver pulls shards from N senders.

Symptom: a stage with more TP or CFG ranks than the next cannot hand over its shards.
Cause: 0.18 knows one sender. Later releases keep a table of ranks that `get` never reads. All of
them trust the metadata, so a bad port raises and a negative size corrupts the pool's free list.
Rule: the metadata is resolved to one checked address, and that sender alone is asked. Metadata that
cannot be resolved fails its own `get`, with the reason in the log.
"""

from types import ModuleType

from kv_patches.omni.connectors import releases
from kv_patches.omni.connectors.declaration import MANY_SENDERS_UPSTREAM, TE, declare
from kv_patches.omni.connectors.metadata import Malformed, resolve, whole_number
from kv_patches.omni.connectors.protocols import GetResult, TransferEngineConnector
from kv_patches.runtime import Cure, Inner, Intervention, Side, logger

KV_RANK_PORT_STRIDE = 16
REFUSED = Intervention("omni_malformed_metadata", "Transfer-engine gets refused for their metadata")


def get(
    inner: Inner[GetResult],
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
            answer = releases.ask_size(connector, pool_key, source["source_host"], source["source_port"])
            if answer is None:
                return None
            source = resolve(source | answer, {})
    except Malformed as reason:
        REFUSED.record("%r", get_key)
        logger.error("kv-patches: get(%r) failed on its metadata: %s", get_key, reason)
        return None
    return inner(from_stage, to_stage, get_key, source)


def check_rank(
    inner: Inner[None], _connector: object, sender_host: str, sender_zmq_port: int, sender_rank: object = None
) -> None:
    rank = None if sender_rank is None else whole_number("sender_rank", sender_rank)
    inner(sender_host, sender_zmq_port, rank)


# 0.18 knows one sender. It gets the table of ranks and the stride under upstream's names.


def add_table(connector: TransferEngineConnector) -> None:
    connector._sender_endpoints = {}


def add_stride(module: ModuleType) -> None:
    vars(module)["KV_RANK_PORT_STRIDE"] = KV_RANK_PORT_STRIDE


def register_rank(
    inner: Inner[None],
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


PATCH = declare(
    name="omni.many-senders",
    symptom="A receiver cannot pull shards from the ranks of a wider stage, and bad metadata breaks it",
    upstream=(Cure(MANY_SENDERS_UPSTREAM),),
    messages=(
        "update_sender_info() got an unexpected keyword argument 'sender_rank'",
        "partial metadata missing source_host/source_port, cannot resolve data_size",
        "Skipping get for ...: data_size is 0",
    ),
    connector=TE,
    cause="The receiver knows only one sender, and trusts a payload's metadata",
    side=Side.RECEIVER,
)
