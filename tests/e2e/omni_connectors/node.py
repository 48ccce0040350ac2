"""What a peer process can be asked to do, with real connectors and the real Mooncake."""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch
import zmq
from mooncake.engine import TransferEngine
from vllm_omni.distributed.omni_connectors import OmniConnectorFactory
from vllm_omni.distributed.omni_connectors.utils.config import ConnectorSpec

from kv_patches.verify.harness.omni_connector_stage import Pipeline, StageClient
from kv_patches.verify.harness.omni_connectors import (
    EDGE,
    address_of,
    engine_config,
    in_thread,
    pool_in_use,
    received,
    shorten_timeouts,
)

MIB = 1 << 20


def table_sizes(owner):
    """The size of each container that an object holds, and of those in the patches' state on it."""
    kept = vars(owner).get("_kv_patches", {}).values()
    sizes = {
        f"{type(holder).__name__}.{name}": len(value)
        for holder in (owner, *kept)
        for name, value in vars(holder).items()
        if isinstance(value, dict | set | list) and value and name != "_kv_patches"
    }
    return sizes | (table_sizes(owner.allocator) if "allocator" in vars(owner) else {})


class Node:
    def __init__(self):
        self.threads = ThreadPoolExecutor(8)
        self.kept = {}
        self.pipeline = None

    def open(self, name, config):
        self.connector = OmniConnectorFactory.create_connector(ConnectorSpec(name=name, extra=config))

    def open_engine(self, role, pool_mib=16):
        self.open("MooncakeTransferEngineConnector", engine_config(role, pool_mib * MIB))
        return address_of(self.connector)

    def call(self, method, *args, **kwargs):
        return getattr(self.connector, method)(*args, **kwargs)

    def put(self, key, payload):
        return self.connector.put(*EDGE, key, payload)

    def put_tensor(self, key, array):
        return self.put(key, torch.from_numpy(array))

    def put_all(self, payloads):
        return [self.put(key, payload) for key, payload in payloads.items()]

    def get(self, key, metadata=None):
        payload = received(self.connector.get(*EDGE, key, metadata))
        return payload.numpy() if isinstance(payload, torch.Tensor) else payload

    def get_all(self, wanted):
        """Concurrently."""
        return list(self.threads.map(lambda each: self.get(*each), wanted))

    def get_and_keep(self, key, metadata):
        self.kept[key] = self.connector.get(*EDGE, key, metadata)

    def read_kept(self, key):
        return received(self.kept.pop(key))

    def abort(self, request_ids):
        self.pipeline = self.pipeline or Pipeline(StageClient(), StageClient())
        for request_id in request_ids:
            self.pipeline.admit(request_id)
        self.pipeline.abort(*request_ids)

    def shorten_timeouts(self, seconds):
        shorten_timeouts(self.connector, seconds)

    def restore_timeouts(self):
        del self.connector._get_req_socket

    def pool_in_use(self):
        return pool_in_use(self.connector)

    def writing(self):
        """A patched sender lists a payload a second time while it writes it."""
        return len(self.connector._local_buffers) > 1 or bool(vars(self.connector).get("_in_flight_buffers"))

    def footprint(self):
        return {"descriptors": len(os.listdir("/proc/self/fd")), **table_sizes(self.connector)}

    def pool_address(self):
        return f"127.0.0.1:{self.connector.rpc_port}", self.connector.base_ptr

    def write_regions(self, session, target, lengths):
        """Copies the start of the pool in one call to the connector's engine. Returns the call's result."""
        offsets = [0, *itertools.accumulate(lengths[:-1])]
        sources, targets = ([base + each for each in offsets] for base in (self.connector.base_ptr, target))
        return self.connector.engine.batch_transfer_sync_write(session, sources, targets, lengths)

    def fill_pool(self, byte):
        self.connector.pool.numpy().fill(byte)

    def count_in_pool(self, byte):
        return int((self.connector.pool.numpy() == byte).sum())

    # For the benchmark.

    def open_bare(self, pool_mib):
        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        self.pool = torch.ones(pool_mib * MIB, dtype=torch.uint8)
        assert self.engine.register_memory(self.pool.data_ptr(), self.pool.numel()) == 0
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.data_ptr()

    def write_bare(self, session, target, size, count):
        """Returns when it started and ended, on the machine's monotonic clock."""
        start = time.monotonic()
        for index in range(count):
            source = self.pool.data_ptr() + index * size
            assert self.engine.batch_transfer_sync_write(session, [source], [target], [size]) == 0
        return start, time.monotonic()

    def offer(self, size, count):
        payload = torch.ones(size, dtype=torch.uint8)
        return [
            (f"request{index}_0_0", self.put(f"request{index}_0_0", payload)[2]) for index in range(count)
        ]

    def pull(self, offers):
        """Returns the seconds that it took."""

        def pull_from_one(wanted):
            for key, metadata in wanted:
                self.connector.get(*EDGE, key, metadata)[0].release()

        return self._time_in_threads(pull_from_one, offers)

    def serve_bare(self):
        """Answers each request with one write. Returns its port."""
        server = zmq.Context.instance().socket(zmq.REP)

        def serve():
            while True:
                session, target, size, index = msgspec.msgpack.decode(server.recv())
                source = self.pool.data_ptr() + index * size
                server.send(
                    b"%d" % self.engine.batch_transfer_sync_write(session, [source], [target], [size])
                )

        port = server.bind_to_random_port("tcp://127.0.0.1")
        in_thread(serve)
        return port

    def ask_bare(self, targets, session, size, count):
        """`targets` has the address that the sender on each port writes to."""
        for port in targets.keys() - self.kept.keys():
            self.kept[port] = zmq.Context.instance().socket(zmq.REQ)
            self.kept[port].connect(f"tcp://127.0.0.1:{port}")

        def ask_one(port):
            for index in range(count):
                self.kept[port].send(msgspec.msgpack.encode((session, targets[port], size, index)))
                assert self.kept[port].recv() == b"0"

        return self._time_in_threads(ask_one, targets)

    def _time_in_threads(self, action, senders):
        together = threading.Barrier(len(senders))

        def run(sender):
            together.wait()
            start = time.monotonic()
            action(sender)
            return start, time.monotonic()

        starts, ends = zip(*self.threads.map(run, senders), strict=True)
        return max(ends) - min(starts)
