"""The model runner of a standalone stage.

A runner has one connector, with one role and one sender. Here it gets `Edges` in its place, which
fetches each request's payload from that request's sender, and sends through a second connector.
Only requests whose client gets a handle leave a payload.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from kv_patches.omni.connectors.engine_names import GetResult, PutResult
from kv_patches.omni.standalone import signatures, wire
from kv_patches.omni.standalone.engine_types import (
    AddressedConnector,
    ConnectorReport,
    InputRegistration,
    StageModelConfig,
    StageModelRunner,
    StageRequest,
)
from kv_patches.omni.standalone.fetcher import PayloadFetcher, Sender
from kv_patches.omni.standalone.outbox import Outbox, payload_key
from kv_patches.omni.standalone.stage import Config
from kv_patches.runtime import own_class, wrap


def apply(module: ModuleType) -> None:
    wrap(own_class(module, "OmniConnectorModelRunnerMixin"), "init_omni_connectors", _init)


def _init(
    inner: Callable[[StageModelConfig], None], runner: StageModelRunner, model_config: StageModelConfig
) -> None:
    specs = wire.edges_of(model_config)
    if not specs or not any(specs.values()):
        inner(model_config)
        return
    edges = Edges(runner, model_config)
    with wrap(runner, "_create_connector", lambda _inner: edges):
        inner(model_config)
    edges.open(**specs)


def _connect(spec: Config, **extra: object) -> AddressedConnector:
    from vllm_omni.distributed.omni_connectors.factory import ConnectorSpec, OmniConnectorFactory

    return OmniConnectorFactory.create_connector(ConnectorSpec(spec["name"], {**spec["extra"], **extra}))


def _discard(worker: Any, request_id: str) -> None:
    if outbox := worker.model_runner.connector.outbox:
        outbox.discard(request_id)


class Edges:
    """Takes the place of the runner's one connector, and has one for each of the stage's two edges."""

    def __init__(self, runner: StageModelRunner, model_config: StageModelConfig) -> None:
        self.config = model_config.stage_connector_config["extra"]
        self.incoming: AddressedConnector | None = None
        self.outgoing: AddressedConnector | None = None
        self.outbox: Outbox | None = None
        self._runner, self._stage_id = runner, model_config.stage_id
        self._signing_key: str | None = None
        self._fetcher = PayloadFetcher(self._fetch, self._deliver)
        # Held while a payload is handed to the runner, so that none is handed to a request that is gone.
        self._delivery = threading.RLock()
        self._arrived: GetResult = None
        self._handles: dict[str, Mapping[str, Any]] = {}
        self._altered: set[str] = set()

    def open(self, incoming: Config | None, outgoing: Config | None) -> None:
        from vllm.v1.worker.worker_base import WorkerBase
        from vllm_omni.distributed.omni_connectors.utils.initialization import KV_REPLICA_PORT_STRIDE
        from vllm_omni.distributed.omni_connectors.utils.kv_utils import get_omni_replica_id

        runner = self._runner
        setattr(WorkerBase, wire.DISCARD, _discard)
        wrap(runner, "accumulate_full_payload_output", self._accumulate)
        wrap(runner, "_poll_single_request", self._poll)
        # The other ranks get their payloads from this one.
        if not runner.is_data_transfer_rank():
            return
        if incoming:
            self.incoming = _connect(incoming)
            wrap(runner, "register_chunk_recv", self._register)
            wrap(runner, "cleanup_finished_request", self._forget)
            wrap(runner, "get_omni_connector_output", self._report_altered)
        if outgoing:
            port = outgoing["extra"]["zmq_port"] + get_omni_replica_id() * KV_REPLICA_PORT_STRIDE
            self.outgoing = _connect(outgoing, zmq_port=port)
            self.outbox = Outbox(self.outgoing, self._stage_id)
            wrap(runner, "get_omni_connector_output", functools.partial(_report_address, self.outgoing))

    def get(self, *_: object, **__: object) -> GetResult:
        return self._arrived

    def put(self, from_stage: str, to_stage: str, put_key: str, data: object) -> PutResult:
        """Always reports success: the outbox does its own retries, so the runner must not try again."""
        assert self.outbox is not None
        if self._signing_key and isinstance(data, dict):
            data = {**data, signatures.SECRET: signatures.secret_for(self._signing_key, put_key)}
        self.outbox.put(put_key, data)
        return True, 0, None

    def close(self) -> None:
        self._fetcher.close()
        for connector in filter(None, (self.incoming, self.outgoing)):
            connector.close()

    def _accumulate(
        self,
        inner: Callable[[str, object, StageRequest], None],
        req_id: str,
        pooler_output: object,
        request: StageRequest,
    ) -> None:
        if (asked := wire.extra_args(request)).get(wire.SENDS):
            self._signing_key = asked.get(wire.SIGNING_KEY)
            inner(req_id, pooler_output, request)

    def _register(self, inner: Callable[[InputRegistration], None], request: InputRegistration) -> None:
        """Starts the fetch under the sender's request id. The runner keeps its own id, for what it sends."""
        inner(request)
        handle = self._handles[request.request_id] = request.sender
        key = payload_key(handle["remote_request_id"], self._stage_id - 1)
        self._fetcher.start(request.request_id, (handle["source_host"], handle["source_port"]), key)

    def _fetch(self, sender: Sender, key: str) -> GetResult:
        assert self.incoming is not None
        # With no size in the metadata, the connector asks the sender for it.
        metadata = {"source_host": sender[0], "source_port": sender[1]}
        return self.incoming.get(str(self._stage_id - 1), str(self._stage_id), key, metadata)

    def _deliver(self, request_id: str, result: tuple[object, int]) -> None:
        secret = result[0].pop(signatures.SECRET, None) if isinstance(result[0], dict) else None
        with self._delivery:
            if request_id not in self._fetcher:
                return
            handle = self._handles[request_id]
            if (
                secret
                and "digest" in handle
                and not signatures.is_genuine(handle["signature"], secret, handle["digest"])
            ):
                self._altered.add(request_id)
            self._arrived = result
            try:
                self._runner._poll_single_request(request_id)
            finally:
                self._arrived = None

    def _poll(self, inner: Callable[[], bool]) -> bool:
        """Polls only while `_deliver` has a payload, so that the runner's own thread finds nothing."""
        with self._delivery:
            return self._arrived is not None and inner()

    def _report_altered(self, inner: Callable[[], ConnectorReport]) -> ConnectorReport:
        """Marks an altered handle in the report of its payload's arrival, so that the request never runs."""
        report = inner()
        for request_id in report.stage_recv_req_ids:
            if request_id in self._altered:
                report.request_metadata.setdefault(request_id, {})[wire.HANDLE_ALTERED] = True
        return report

    def _forget(self, inner: Callable[[str], None], req_id: str) -> None:
        with self._delivery:
            self._fetcher.forget(req_id)
            self._handles.pop(req_id, None)
            self._altered.discard(req_id)
        inner(req_id)


def _report_address(outgoing: AddressedConnector, inner: Callable[[], ConnectorReport]) -> ConnectorReport:
    report, address = inner(), outgoing.get_connection_info()
    report.sender = (address["host"], int(address["zmq_port"]))
    return report
