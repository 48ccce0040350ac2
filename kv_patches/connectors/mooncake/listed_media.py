"""Tells a decode scheduler which media the prefill server had, by which it knows a stand-in.

With this connector the router passes no answer on. So its fingerprint takes the way of the KV:

1. The prefill worker adds it to its answer, unless both servers were sent the media themselves.
2. The decode worker reports it as the step's worker metadata, no later than the end of the load.
3. The scheduler gives it to `handoff/stand_ins.py`.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.mooncake.pull_fields import MODULE, WORKER
from kv_patches.connectors.mooncake.refusing_socket import AnsweringWorker, RouterSocket
from kv_patches.runtime import Hook, members, own_class, state_of, wrap
from kv_patches.transfer.handoff import fingerprint, stand_ins
from kv_patches.transfer.handoff.fingerprint import FIELD, Fingerprint


class Listings(dict[str, Fingerprint]):
    """Prefill fingerprints by `transfer_id`. Only a patched scheduler is sent any, so it can read this."""

    def aggregate(self, other: "Listings") -> "Listings":
        return Listings(self | other)


class _ListingConnector(Protocol):
    connector_worker: Any


class _WorkerReport(Protocol):
    kv_connector_worker_meta: object


def is_news(offer: Fingerprint, need: Fingerprint) -> bool:
    ours, theirs = fingerprint.entries(need), fingerprint.entries(offer)
    if ours is None or theirs is None:
        return False
    return ours.keys() != theirs.keys() or any(entry.form for entry in ours.values())


class ListingSocket:
    def __init__(self, worker: AnsweringWorker, socket: RouterSocket, listings: Listings) -> None:
        self._worker, self._socket, self._listings = worker, socket, listings

    async def send_multipart(self, frames: tuple[bytes, bytes]) -> None:
        if self._listings:
            response = self._worker._xfer_resp_decoder.decode(frames[1])
            setattr(response, FIELD, dict(self._listings))
            frames = frames[0], self._worker._encoder.encode(response)
        await self._socket.send_multipart(frames)


def _received(worker: object) -> Listings:
    """For `state_of`: what the receiver's thread has for the next step."""
    return Listings()


def _read_answer(inner: Callable[[object], None], worker: object, response: object) -> None:
    if listings := getattr(response, FIELD, None):
        state_of(worker, _received).update(listings)
    inner(response)


def _report(received: Listings, inner: Callable[[], object]) -> object:
    return inner() or Listings(received.popitem() for _ in range(len(received))) or None


def _tell_scheduler(inner: Callable[[_WorkerReport], None], connector_output: _WorkerReport) -> None:
    if isinstance(listings := connector_output.kv_connector_worker_meta, Listings):
        stand_ins.learn(listings)
    inner(connector_output)


def _apply(module: ModuleType) -> None:
    import msgspec

    field = (FIELD, dict[str, Fingerprint] | None, None)
    answer = msgspec.defstruct("ExtendedAnswer", [field], bases=(module.MooncakeXferResponse,))

    def extend_answers(build: Callable[[], None], worker: Any) -> None:
        build()
        worker._xfer_resp_decoder = msgspec.msgpack.Decoder(answer)

    def connect(build: Callable[[Any], None], connector: _ListingConnector, vllm_config: Any) -> None:
        build(vllm_config)
        if not vllm_config.model_config.is_multimodal_model:
            return
        if connector.connector_worker is None:
            wrap(connector, "update_connector_output", _tell_scheduler)
        else:
            received = state_of(connector.connector_worker, _received)
            wrap(connector, "build_connector_worker_meta", functools.partial(_report, received))

    wrap(own_class(module, WORKER), "__init__", extend_answers)
    wrap(own_class(module, WORKER), "process_pulling_result", _read_answer)
    wrap(own_class(module, "MooncakeConnector"), "__init__", connect)


_SEAMS = (
    *members(WORKER, "__init__(...)", "_xfer_resp_decoder", "process_pulling_result(response, ...)"),
    *members(
        "MooncakeConnector",
        "__init__(vllm_config, ...)",
        "connector_worker",
        "build_connector_worker_meta()",
        "update_connector_output(connector_output)",
    ),
    "MooncakeXferResponse",
    "vllm.v1.outputs:KVConnectorOutput.kv_connector_worker_meta",
    "vllm.config.model:ModelConfig.is_multimodal_model",
)
HOOK = Hook(MODULE, _apply, _SEAMS)
