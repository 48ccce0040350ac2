import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.v1.request import RequestStatus

from kv_patches.verify.worker.mooncake_parameters import decoder_with_request

COMPLETE = {"transfer_id": "t", "remote_engine_id": "prefill", "remote_bootstrap_addr": "http://127.0.0.1:1"}
UNUSABLE = [
    *({name: value for name, value in COMPLETE.items() if name != missing} for missing in COMPLETE),
    *({**COMPLETE, name: value} for name in COMPLETE for value in (None, ["x"])),
]


@pytest.mark.parametrize("parameters", UNUSABLE)
def test_a_request_that_names_no_pull_is_computed_locally(parameters):
    step = decoder_with_request(**parameters).schedule()
    assert step.num_scheduled_tokens == {"a": 8}
    assert not step.kv_connector_metadata.reqs_to_recv


@pytest.mark.parametrize("parameters", UNUSABLE)
def test_it_can_be_aborted_in_the_queue(parameters):
    scheduler = decoder_with_request(**parameters)
    scheduler.finish_requests("a", RequestStatus.FINISHED_ABORTED)
    assert not scheduler.schedule().kv_connector_metadata.reqs_to_recv


def test_complete_parameters_start_a_pull():
    step = decoder_with_request(**COMPLETE).schedule()
    assert not step.num_scheduled_tokens
    assert list(step.kv_connector_metadata.reqs_to_recv["prefill"]) == ["a"]


def test_a_sibling_connector_still_sees_the_parameters():
    scheduler = decoder_with_request(remote_block_ids=[1, 2])
    request = scheduler.requests["a"]
    assert scheduler.connector.get_num_new_matched_tokens(request, 0) == (0, False)
    assert request.kv_transfer_params["do_remote_prefill"] is True
