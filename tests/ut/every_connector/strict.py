"""The simulation with a connector that no patch knows, and that accepts only stock's order of calls."""

import itertools
from dataclasses import replace

from kv_patches.engine import proved
from kv_patches.verify.harness import peer, schedulers
from kv_patches.verify.harness.simulation import Simulation
from tests.ut.every_connector.call_order import CallOrder
from tests.ut.simulation import schedules


class StrictConnector(peer.PeerConnector):
    """As FlexKV does, it keeps the blocks of a request that ends during its load, and reports that load."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._loading = set()

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if num_external_tokens and not self._script(request).load.sync:
            self._loading.add(request.request_id)

    def update_connector_output(self, connector_output):
        self._loading.difference_update(connector_output.finished_recving or ())

    def request_finished_all_groups(self, request, block_ids):
        if request.request_id in self._loading:
            return True, None
        return super().request_finished_all_groups(request, block_ids)


class MayFail(Simulation):
    """A request may end with an error under `recompute`, where its connector is not proved to bear more."""

    def _breach_of_policy(self, client):
        loads_again = not proved.may_decline_all(self.scheduler) and client.request in self.peer.failed
        if client.failed and (loads_again or not proved.may_start_again(self.scheduler)):
            return None
        return super()._breach_of_policy(client)


class StrictSimulation(MayFail):
    def __init__(self, scenario):
        transfer = (scenario.setup.transfer or peer.transfer()) | {
            "kv_connector": StrictConnector.__name__,
            "kv_connector_module_path": __name__,
        }
        super().__init__(replace(scenario, setup=replace(scenario.setup, transfer=transfer)))
        CallOrder(self.scheduler, self.peer.failed)


def scenario(seed):
    """The simulation's own schedules that have one connector, whose transfers each end with one report."""
    variants = list(schedulers.variants().values())
    variant, numbers = variants[seed // 2 % len(variants)], itertools.count(101 * seed, 2)
    draws = (schedules.scenario(number, variant) for number in numbers)
    drawn = next(each for each in draws if (each.setup.transfer or {}).get("kv_connector") == "PeerConnector")
    plain = {"empty_pull": None, "echo": None, "stutter": False}
    return replace(drawn, jobs=tuple(replace(j, transfers=replace(j.transfers, **plain)) for j in drawn.jobs))
