"""A decode server's real scheduler, which shows what a worker's report does to a request."""

import contextlib
import time
from collections.abc import Callable, Iterator
from enum import Enum
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector import factory

from kv_patches.verify.harness import engine, peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.reports import stages

BLOCK_SIZE = 32
LOADED = 2 * BLOCK_SIZE
ONE_GROUP, TWO_GROUPS = (None,), (None, 4 * BLOCK_SIZE)


class Ending(Enum):
    WAITS = "waits for its load"
    ERROR = "ends with an error"
    RECOMPUTED = "is computed again"
    RESUMED = "runs on the loaded blocks"


class Decoder(Driver):
    def __init__(
        self,
        windows: tuple[int | None, ...] = ONE_GROUP,
        policy: str = "fail",
        connector: dict[str, Any] | None = None,
    ) -> None:
        setup = engine.Setup(
            block_size=BLOCK_SIZE,
            async_scheduling=False,
            prefix_caching=connector is not None,
            windows=windows,
            transfer={**(connector or peer.transfer("kv_consumer")), "kv_load_failure_policy": policy},
        )
        # On 0.18 a server turns the hybrid cache manager off for some connectors. One group does not need it.
        with mock.patch.object(factory, "supports_hma", return_value=True):
            super().__init__(setup)
        self.endings: dict[str, Ending] = {}

    def admit(self, request_id: str) -> list[list[int]]:
        """The scripted connector asks for a load that no rank runs. Returns its blocks, by cache group."""
        self.add_request(request_id, [7] * (LOADED + 1), transfers=peer.Transfers(peer.Load(LOADED)))
        self.endings[request_id] = Ending.WAITS
        self.hear(None)
        return [list(table) for table in self.scheduler.connector.peer.open.pop().tables]

    def hear(self, report: Any) -> None:
        """One step that ends with this report, and one more to act on it."""
        for each in (report, None):
            self.end_step(self.scheduler.schedule(), each)

    def end_step(self, step: Any, report: Any = None, **fields: Any) -> list[Any]:
        for name, tokens in step.num_scheduled_tokens.items():
            if self.endings[name] is Ending.WAITS:
                self.endings[name] = Ending.RESUMED if tokens == 1 else Ending.RECOMPUTED
        outputs = super().end_step(step, report, **fields)
        self.endings |= {
            each.request_id: Ending.ERROR for each in outputs if str(each.finish_reason) == "error"
        }
        return outputs

    def follow(self, connector: Any, until: Callable[[], bool] | None = None, limit_s: float = 10) -> None:
        """Steps with a worker's connector until the server is idle, or the time is up."""
        deadline = time.monotonic() + limit_s
        while not (until() if until else self.is_idle) and time.monotonic() < deadline:
            self.hear(poll(connector))
            time.sleep(0.005)


def remote_parameters(request_id: str, groups: list[list[int]], port: int) -> dict[str, Any]:
    """The `kv_transfer_params` of a prefill server that has the request in the same blocks."""
    return {
        "remote_block_ids": groups,
        "remote_engine_id": "prefill",
        "remote_request_id": request_id,
        "remote_host": "127.0.0.1",
        "remote_port": port,
    }


def poll(connector: Any) -> Any:
    """A connector's report, asked for in the order of the model runners."""
    if hasattr(connector, "get_transfer_results"):
        results = connector.get_transfer_results(set())
        fields = {"finished_recving": results.finished_recving, "failed_recving": results.failed_recving}
    else:
        fields = {"finished_recving": connector.get_finished(set())[1]}
    return stages.report(**fields, invalid_block_ids=connector.get_block_ids_with_load_errors())


@contextlib.contextmanager
def only_rank(module: ModuleType, config: Any, **scripted: Any) -> Iterator[None]:
    """While a connector's worker is built, stands in for the process groups that its module uses."""
    # The engine core settles it before the workers start. Earlier releases ask a function.
    config.cache_config.kv_cache_layout = "HND"
    group = SimpleNamespace(rank_in_group=0, world_size=1)
    scripted = {
        "get_tensor_model_parallel_rank": lambda: 0,
        "get_tensor_model_parallel_world_size": lambda: 1,
        **dict.fromkeys(("get_pp_group", "get_tp_group", "get_pcp_group", "get_dcp_group"), lambda: group),
        "get_kv_cache_layout": lambda: "HND",
        **scripted,
    }
    used = {name: value for name, value in scripted.items() if hasattr(module, name)}
    with (
        set_current_vllm_config(config),
        mock.patch.multiple(module, **used),
        mock.patch("torch.accelerator.current_device_index", lambda: 0),
    ):
        yield
