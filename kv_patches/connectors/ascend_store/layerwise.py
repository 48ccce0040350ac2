"""Symptom: the prefill server dies with `IndexError` when the decode server's store has part of a prompt.

Cause: under `MultiConnector` the store wins the load, and the scheduler allocates blocks for its hit. The
layerwise connector still asks the prefill server to write the whole prompt, into those blocks.

Rule: beside the layerwise connector, the store offers nothing to a request that a prefill server will fill.
"""

from typing import Any

from kv_patches.connectors.ascend_store import releases
from kv_patches.engine.children import is_kind
from kv_patches.engine.protocols import Request
from kv_patches.runtime import ASCEND, Inner, Message, Patch, Side


def stores_beside_it(parent: Any) -> list[object]:
    has_layerwise = any(is_kind(child, "MooncakeLayerwiseConnector") for child in parent._connectors)
    return [child for child in parent._connectors if has_layerwise and is_kind(child, releases.NAME)]


def match(inner: Inner[object], store: object, request: Request) -> object:
    params = request.kv_transfer_params
    return (0, False) if isinstance(params, dict) and params.get("do_remote_prefill") else inner(request)


PATCH = Patch(
    name="worker.ascend-store-layerwise",
    symptom="Beside MooncakeLayerwiseConnector, a hit in AscendStoreConnector kills the prefill server",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/13474",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    connector=releases.NAME,
    other_connectors=("MooncakeLayerwiseConnector",),
    side=Side.DECODE,
    cause="The decode server's store won the load, so the prefill server was offered too few blocks",
    messages=(Message("IndexError: list index out of range", within="get_transfer_mappings"),),
)
