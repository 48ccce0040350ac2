"""What a child of `MultiConnector` is told, and what becomes of its answer."""

from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver

pytestmark = pytest.mark.patch("worker.multi-connector-transfers")


class Child(KVConnectorBase_V1, SupportsHMA):
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None

    def setting(self, name):
        return self._kv_transfer_config.get_from_extra_config(name, None)

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return self.setting("offer") or 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self.told = blocks.get_block_ids(), num_external_tokens

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished(self, request, block_ids):
        return False, self.setting("answer")

    def request_finished_all_groups(self, request, block_ids):
        """As many connectors do, it calls its other method. This one then makes a new answer."""
        saves, answer = self.request_finished(request, block_ids[0])
        return saves, answer and dict(answer)


def serve(*settings):
    """The server, the blocks of its one request, and that request's last output."""
    child = {"kv_connector": "Child", "kv_connector_module_path": __name__, "kv_role": "kv_both"}
    children = {"connectors": [child | {"kv_connector_extra_config": each} for each in settings]}
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": children}
    with mock.patch.object(factory, "supports_hma", return_value=True):
        server = Driver(engine.Setup(async_scheduling=False, transfer=transfer))
    server.add_request("a", range(10))
    step = server.scheduler.schedule()
    [output] = server.end_step(step)
    return server, step.scheduled_new_reqs[0].block_ids, output


@pytest.mark.parametrize("offers", [[0], [0, 0], [4, 0], [0, 4]])
def test_a_child_with_nothing_to_load_is_told_of_the_requests_blocks(offers):
    server, blocks, _ = serve(*({"offer": each} for each in offers))
    assert [child.told for child in server.scheduler.connector._connectors] == [
        (blocks, each) for each in offers
    ]


@pytest.mark.parametrize(
    ("answers", "merged"),
    [
        ([{"a": 1}, None, {"b": 2}], {"a": 1, "b": 2}),
        ([{"a": 1}, {"a": 2, "b": 2}], {"a": 1}),
        ([None, {"b": 2}], {"b": 2}),
    ],
)
def test_several_childrens_answers_become_one(answers, merged):
    assert serve(*({"answer": each} for each in answers))[2].kv_transfer_params == merged
