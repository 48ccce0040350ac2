"""Ends every load for its request, for `worker.nixl-peers`.

1. A load that has not ended within its limit has failed. NIXL cannot stop a read, so the blocks stay
   taken until it lands or its connection breaks. The request does not wait for that.
2. An error while a load's reads are posted fails that load, and not the engine.
"""

import math
import time
from collections.abc import Callable

from kv_patches.connectors import abandoned_loads, load_failures
from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlStep, NixlWorker
from kv_patches.runtime import Intervention, logger, wrap

TIMED_OUT = Intervention("timed_out_loads", "NIXL loads that failed because they outlasted kv_load_timeout")
SETTING = "kv_load_timeout"
SETTINGS = ("kv_transfer_config",)
_LEAST_DEFAULT_SECONDS = 10


def seconds(worker: NixlWorker) -> float:
    """Two leases. A release without heartbeats has one long lease, and that is the limit."""
    from vllm import envs

    setting = worker.kv_transfer_config.get_from_extra_config
    if hasattr(worker, "_send_heartbeats"):
        default = 2 * float(str(setting("kv_lease_duration", 30)))
    else:
        default = envs.VLLM_NIXL_ABORT_REQUEST_TIMEOUT
    given = setting(SETTING, None)
    try:
        limit = max(default, _LEAST_DEFAULT_SECONDS) if given is None else float(str(given))
    except ValueError:
        limit = math.nan
    if not limit > 0:
        raise ValueError(f"{SETTING} in kv_connector_extra_config must be seconds above 0, not {given!r}")
    return limit


class LoadDeadlines:
    def __init__(self, worker: NixlWorker) -> None:
        self._worker, self._limit = worker, seconds(worker)
        self._started: dict[str, float] = {}
        """The oldest first."""
        self._last_step = 0.0
        wrap(worker, "start_load_kv", self._start)
        wrap(worker, "_read_blocks_for_req", self._post)

    def _start(self, inner: Callable[[NixlStep], None], metadata: NixlStep) -> None:
        if self._started or metadata.reqs_to_recv:
            self._fail_overdue()
            self._last_step = time.monotonic()
            for request_id in metadata.reqs_to_recv:
                self._started.pop(request_id, None)
                self._started[request_id] = self._last_step
        inner(metadata)

    def _fail_overdue(self) -> None:
        """By the time of the last step, which polled them. A load may have landed during a pause."""
        while self._started:
            request_id, started = next(iter(self._started.items()))
            load = self._worker._recving_metadata.get(request_id)
            if load is not None and any(load.local_block_ids):
                if self._last_step - started < self._limit:
                    return
                TIMED_OUT.record("request %r", request_id)
                logger.warning(
                    "kv-patches: the load of request %r from %r has failed: it took over %g s (%s)",
                    *(request_id, load.remote.host, self._limit, SETTING),
                )
                load_failures.report(self._worker, request_id, load.local_block_ids)
            del self._started[request_id]

    def _post(self, inner: Callable[[str, NixlLoad], None], req_id: str, meta: NixlLoad) -> None:
        try:
            inner(req_id, meta)
        except Exception:
            logger.exception("kv-patches: the load of request %r has failed, since it cannot be read", req_id)
            releases.fail(self._worker, req_id, meta)


HOOKS = (
    *releases.on_each(
        "worker",
        LoadDeadlines,
        "start_load_kv(metadata)",
        "_read_blocks_for_req(req_id, meta)",
        *SETTINGS,
        *releases.FAILING,
    ),
    *releases.reporting_failures(),
    *(
        hook
        for home in releases.HOMES
        for hook in abandoned_loads.hooks(*releases.connector_of(home), when=home.when)
    ),
)
