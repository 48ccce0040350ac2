"""The model runner of a standalone stage.

A runner has one connector, with one role and one sender. Here it gets `Edges` in its place, which
fetches each request's payload from that request's sender, and sends through a second connector.
Only requests whose client gets a handle leave a payload.
"""

import threading
from collections.abc import Mapping
from typing import Any

from kv_patches.engine.added_fields import MODEL_FAILED, SECRET, SENDS, SIGNING_KEY, WITHDRAW_PAYLOAD
from kv_patches.omni.connectors.protocols import GetResult, OmniRequest, PutResult, TransferEngineConnector
from kv_patches.omni.standalone import releases, signatures
from kv_patches.omni.standalone.fetcher import PayloadFetcher, Sender
from kv_patches.omni.standalone.outbox import Outbox, payload_key
from kv_patches.omni.standalone.protocols import OmniConnectorOutput, OmniModelRunner
from kv_patches.omni.standalone.scheduler import HANDLE_ALTERED
from kv_patches.omni.standalone.stage import Config
from kv_patches.runtime import Inner, logger, wrap


def with_edges(runner: OmniModelRunner) -> list[OmniModelRunner]:
    return [runner] if any(releases.edges_of(runner.model_config).values()) else []


def _connect(spec: Config, **extra: object) -> TransferEngineConnector:
    from vllm_omni.distributed.omni_connectors.factory import ConnectorSpec, OmniConnectorFactory

    return OmniConnectorFactory.create_connector(ConnectorSpec(spec["name"], {**spec["extra"], **extra}))


def _discard(worker: Any, request_id: str) -> None:
    if outbox := worker.model_runner.connector.outbox:
        outbox.discard(request_id)


class Edges:
    """Takes the place of the runner's one connector, and has one for each of the stage's two edges."""

    def __init__(self, runner: OmniModelRunner, _same: object) -> None:
        self.config = runner.model_config.stage_connector_config["extra"]
        self.incoming: TransferEngineConnector | None = None
        self.outgoing: TransferEngineConnector | None = None
        self.outbox: Outbox | None = None
        self._runner, self._stage_id = runner, runner.model_config.stage_id
        self._signing_key: str | None = None
        self._fetcher = PayloadFetcher(self._fetch, self._deliver)
        # Held while a payload is handed to the runner, so that none is handed to a request that is gone.
        self._delivery = threading.RLock()
        self._arrived: GetResult = None
        self._handles: dict[str, Mapping[str, Any]] = {}
        self._altered: set[str] = set()

    def open(self, inner: Inner[None]) -> None:
        from vllm.v1.worker.worker_base import WorkerBase
        from vllm_omni.distributed.omni_connectors.utils.initialization import KV_REPLICA_PORT_STRIDE
        from vllm_omni.distributed.omni_connectors.utils.kv_utils import get_omni_replica_id

        with wrap(self._runner, "_create_connector", lambda _inner: self):
            inner()
        setattr(WorkerBase, WITHDRAW_PAYLOAD, _discard)
        # The other ranks get their payloads from this one.
        edges = releases.edges_of(self._runner.model_config) if self._runner.is_data_transfer_rank() else {}
        if incoming := edges.get("incoming"):
            self.incoming = _connect(incoming)
        if outgoing := edges.get("outgoing"):
            port = outgoing["extra"]["zmq_port"] + get_omni_replica_id() * KV_REPLICA_PORT_STRIDE
            self.outgoing = _connect(outgoing, zmq_port=port)
            self.outbox = Outbox(self.outgoing, self._stage_id)

    def get(self, *_: object, **__: object) -> GetResult:
        return self._arrived

    def put(self, from_stage: str, to_stage: str, put_key: str, data: object) -> PutResult:
        """Always reports success: the outbox does its own retries, so the runner must not try again."""
        assert self.outbox is not None
        if self._signing_key and isinstance(data, dict):
            data = {**data, SECRET: signatures.secret_for(self._signing_key, put_key)}
        self.outbox.put(put_key, data)
        return True, 0, None

    def close(self) -> None:
        self._fetcher.close()
        for connector in filter(None, (self.incoming, self.outgoing)):
            connector.close()

    def keep(self, inner: Inner[None], req_id: str, pooler_output: object, request: OmniRequest) -> None:
        if (asked := releases.extra_args(request)).get(SENDS):
            self._signing_key = asked.get(SIGNING_KEY)
            inner(req_id, pooler_output, request)

    def register(self, inner: Inner[None], request: Any) -> None:
        """Starts the fetch under the sender's request id. The runner keeps its own id, for what it sends."""
        inner(request)
        if self.incoming is None:
            return
        handle = self._handles[request.request_id] = request.sender
        key = payload_key(handle["remote_request_id"], self._stage_id - 1)
        self._fetcher.start(request.request_id, (handle["source_host"], handle["source_port"]), key)

    def _fetch(self, sender: Sender, key: str) -> GetResult:
        assert self.incoming is not None
        # With no size in the metadata, the connector asks the sender for it.
        metadata = {"source_host": sender[0], "source_port": sender[1]}
        return self.incoming.get(str(self._stage_id - 1), str(self._stage_id), key, metadata)

    def _deliver(self, request_id: str, result: tuple[object, int]) -> None:
        secret = result[0].pop(SECRET, "") if isinstance(result[0], dict) else ""
        with self._delivery:
            if request_id not in self._fetcher:
                return
            handle = self._handles[request_id]
            is_signed = secret and "digest" in handle
            if is_signed and not signatures.is_genuine(handle["signature"], secret, handle["digest"]):
                self._altered.add(request_id)
            self._arrived = result
            try:
                self._runner._poll_single_request(request_id)
            finally:
                self._arrived = None

    def poll(self, inner: Inner[bool]) -> bool:
        """Polls only while `_deliver` has a payload, so that the runner's own thread finds nothing."""
        with self._delivery:
            return self._arrived is not None and inner()

    def report(self, inner: Inner[OmniConnectorOutput]) -> OmniConnectorOutput:
        """Marks an altered handle in the report of its payload's arrival, so that the request never runs."""
        report = inner()
        for request_id in self._altered.intersection(report.stage_recv_req_ids):
            report.request_metadata.setdefault(request_id, {})[HANDLE_ALTERED] = True
        if self.outgoing:
            address = self.outgoing.get_connection_info()
            report.sender = (address["host"], int(address["zmq_port"]))
        return report

    def forget(self, inner: Inner[None], req_id: str) -> None:
        with self._delivery:
            self._fetcher.forget(req_id)
            self._handles.pop(req_id, None)
            self._altered.discard(req_id)
        inner(req_id)


def is_vocoder(runner: OmniModelRunner) -> bool:
    return bool(releases.edges_of(runner.model_config)) and runner.model_config.stage_id > 0


def decode(inner: Inner[object], _runner: object) -> object:
    """A vocoder's codes may come from a client here, and only the model knows all that it requires of them.

    So an error in its forward pass fails the requests of that batch, and not the engine. A vocoder keeps
    nothing from one step to the next that the error could spoil.
    """
    try:
        return inner()
    except Exception:
        import torch
        from vllm_omni.model_executor.models.output_templates import OmniOutput

        logger.exception("kv-patches: the model could not decode a batch, whose requests fail")
        # Every request of the batch gets it, beside what other steps made of its codes.
        return OmniOutput(None, {MODEL_FAILED: torch.ones(1)})
