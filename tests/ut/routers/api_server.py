"""One API server in front of one or several DP engines, with vLLM's own choice of an engine."""

import copy
from collections import Counter, deque

from vllm.v1.engine.core_client import DPLBAsyncMPClient


class _Engines:
    """Stands where a `Server` has its engine core. Each engine gets its messages in order, at `deliver`."""

    def __init__(self, servers):
        self._cores = [server.core for server in servers]
        self._inboxes = [deque() for _ in servers]
        self._balancer = object.__new__(DPLBAsyncMPClient)  # Its `__init__` starts processes.
        # Waiting and running requests, and in later releases the share of the blocks that is taken.
        counts = 3 if "engine_inflight" in DPLBAsyncMPClient.__init__.__code__.co_names else 2
        vars(self._balancer).update(
            vllm_config=servers[0].scheduler.vllm_config,
            core_engines=list(range(len(servers))),
            lb_engines=[[0] * counts for _ in servers],
            client_count=1,
            eng_start_index=0,
            reqs_in_flight={},
            engine_inflight=Counter(),
            streaming_reqs=set(),
        )

    def preprocess_add_request(self, request):
        rank = self._balancer.get_core_engine_for_request(request) if len(self._cores) > 1 else 0
        added, wave = self._cores[rank].preprocess_add_request(request)
        return added, (rank, wave)

    def add_request(self, request, place):
        rank, wave = place
        self._inboxes[rank].append(lambda core: core.add_request(request, wave))

    def abort_requests(self, request_ids):
        for inbox in self._inboxes:
            inbox.append(lambda core: core.abort_requests(request_ids))

    def deliver(self, goes_on=lambda: True):
        for core, inbox in zip(self._cores, self._inboxes, strict=True):
            while inbox and goes_on():
                inbox.popleft()(core)


def api_server(servers):
    """It takes requests as a `Server` does. The engines are stepped one by one."""
    front = copy.copy(servers[0])
    front.core = _Engines(servers)
    for server in servers:
        server._processor = front._processor
    return front
