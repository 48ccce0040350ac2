"""The model runner of a standalone stage.

A runner has one connector, with one role and one sender. Here it gets `Edges` in its place, which
fetches each request's payload from that request's sender, and sends through a second connector.
Only requests whose client gets a handle leave a payload.
"""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.standalone import wire
from kv_patches.omni.standalone.outbox import Outbox, payload_key
from kv_patches.omni.standalone.pulls import Pulls, Sender
from kv_patches.runtime import own_class, with_arguments


def apply(module: ModuleType) -> None:
    runner = own_class(module, "OmniConnectorModelRunnerMixin")
    wrapt.wrap_function_wrapper(runner, "init_omni_connectors", _init)


@with_arguments
def _init(wrapped: Callable[..., Any], runner: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    specs = wire.edges_of(model_config)
    if not specs or not any(specs.values()):
        return wrapped(model_config, *args, **kwargs)
    edges = Edges(runner, model_config)
    runner._create_connector = lambda _: edges
    result = wrapped(model_config, *args, **kwargs)
    edges.open(**specs)
    return result


def _connect(spec: dict[str, Any], **extra: Any) -> Any:
    from vllm_omni.distributed.omni_connectors.factory import ConnectorSpec, OmniConnectorFactory

    return OmniConnectorFactory.create_connector(ConnectorSpec(spec["name"], {**spec["extra"], **extra}))


def _discard(worker: Any, request_id: str) -> None:
    if outbox := worker.model_runner.connector.outbox:
        outbox.discard(request_id)


class Edges:
    """To the runner, a connector."""

    def __init__(self, runner: Any, model_config: Any) -> None:
        self.config = model_config.stage_connector_config["extra"]
        self.incoming: Any = None
        self.outgoing: Any = None
        self.outbox: Outbox | None = None
        self._runner, self._stage_id = runner, model_config.stage_id
        self._pulls = Pulls(self._fetch, self._deliver)
        # Held while a payload is handed to the runner, so that none is handed to a request that is gone.
        self._delivery = threading.RLock()
        self._arrived: Any = None

    def open(self, incoming: dict[str, Any] | None, outgoing: dict[str, Any] | None) -> None:
        from vllm.v1.worker.worker_base import WorkerBase
        from vllm_omni.distributed.omni_connectors.utils.initialization import KV_REPLICA_PORT_STRIDE
        from vllm_omni.distributed.omni_connectors.utils.kv_utils import get_omni_replica_id

        runner = self._runner
        setattr(WorkerBase, wire.DISCARD, _discard)
        wrapt.wrap_function_wrapper(runner, "accumulate_full_payload_output", self._accumulate)
        wrapt.wrap_function_wrapper(runner, "_poll_single_request", self._poll)
        # The other ranks get their payloads from this one.
        if not runner.is_data_transfer_rank():
            return
        if incoming:
            self.incoming = _connect(incoming)
            wrapt.wrap_function_wrapper(runner, "register_chunk_recv", self._register)
            wrapt.wrap_function_wrapper(runner, "cleanup_finished_request", self._forget)
        if outgoing:
            port = outgoing["extra"]["zmq_port"] + get_omni_replica_id() * KV_REPLICA_PORT_STRIDE
            self.outgoing = _connect(outgoing, zmq_port=port)
            self.outbox = Outbox(self.outgoing, self._stage_id)
            wrapt.wrap_function_wrapper(runner, "get_omni_connector_output", self._report_address)

    def get(self, *_: Any, **__: Any) -> Any:
        return self._arrived

    def put(self, from_stage: str, to_stage: str, put_key: str, data: Any) -> tuple[bool, int, None]:
        """The outbox has tried for as long as is useful, so the runner need not try again."""
        assert self.outbox is not None
        self.outbox.put(put_key, data)
        return True, 0, None

    def close(self) -> None:
        self._pulls.close()
        for connector in filter(None, (self.incoming, self.outgoing)):
            connector.close()

    @with_arguments
    def _accumulate(
        self,
        wrapped: Callable[..., Any],
        _: Any,
        req_id: Any,
        pooler_output: Any,
        request: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if wire.extra_args(request).get(wire.SENDS):
            wrapped(req_id, pooler_output, request, *args, **kwargs)

    def _report_address(self, wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        report, address = wrapped(*args, **kwargs), self.outgoing.get_connection_info()
        report.sender = (address["host"], int(address["zmq_port"]))
        return report

    @with_arguments
    def _register(self, wrapped: Callable[..., Any], _: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        """The runner keeps the request's own id, from which it makes the key of the payload it sends."""
        wrapped(request, *args, **kwargs)
        handle = request.sender
        key = payload_key(handle["remote_request_id"], self._stage_id - 1)
        self._pulls.start(request.request_id, (handle["source_host"], handle["source_port"]), key)

    def _fetch(self, sender: Sender, key: str) -> Any:
        # With no size in the metadata, the connector asks the sender for it.
        metadata = {"source_host": sender[0], "source_port": sender[1]}
        return self.incoming.get(str(self._stage_id - 1), str(self._stage_id), key, metadata)

    def _deliver(self, request_id: str, payload: Any) -> None:
        with self._delivery:
            if request_id in self._pulls:
                self._arrived = payload
                try:
                    self._runner._poll_single_request(request_id)
                finally:
                    self._arrived = None

    def _poll(self, wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> bool:
        """The runner's own thread polls too, and finds nothing."""
        with self._delivery:
            return self._arrived is not None and wrapped(*args, **kwargs)

    @with_arguments
    def _forget(self, wrapped: Callable[..., Any], _: Any, req_id: Any, *args: Any, **kwargs: Any) -> None:
        with self._delivery:
            self._pulls.forget(req_id)
        wrapped(req_id, *args, **kwargs)
