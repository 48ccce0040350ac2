import copy

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.handoff.pairs import unchecked
from kv_patches.verify.harness.reports import stages
from kv_patches.verify.harness.reports.decoder import Decoder, Ending

pytestmark = pytest.mark.patch("worker.mooncake-parameters")
NAMES = {"transfer_id": "t", "remote_engine_id": "prefill", "remote_bootstrap_addr": "http://127.0.0.1:1"}
PULL = {"do_remote_prefill": True, **NAMES}
UNUSABLE = [
    *({name: value for name, value in PULL.items() if name != missing} for missing in NAMES),
    *({**PULL, name: value} for name in NAMES for value in (None, ["x"])),
]
ODD = st.sampled_from([None, "", 0, 5, 1.5, True, ["x"], {"x": 1}])


def server_with_request(parameters, role="kv_consumer"):
    server = Decoder(connector={"kv_connector": "MooncakeConnector", "kv_role": role})
    server.add_request("a", [7] * 8, sampling={"extra_args": {"kv_transfer_params": parameters}})
    return server


@st.composite
def any_parameters(draw):
    """A router's, with some of them left out or changed."""
    parameters = {**NAMES, "do_remote_prefill": draw(st.booleans()), "do_remote_decode": draw(st.booleans())}
    names = st.sampled_from(list(parameters))
    parameters |= draw(st.dictionaries(names, ODD, max_size=2))
    missing = draw(st.sets(names, max_size=2))
    return {name: value for name, value in parameters.items() if name not in missing}


@pytest.mark.parametrize("parameters", UNUSABLE)
def test_a_request_that_names_no_pull_is_computed_locally(parameters):
    step = server_with_request(dict(parameters)).scheduler.schedule()
    assert step.num_scheduled_tokens == {"a": 8}
    assert not step.kv_connector_metadata.reqs_to_recv


def test_a_sibling_connector_still_sees_the_parameters():
    parameters = {"do_remote_prefill": True, "do_remote_decode": True, "remote_block_ids": [1, 2]}
    scheduler = server_with_request(dict(parameters)).scheduler
    scheduler.schedule()
    assert scheduler.requests["a"].kv_transfer_params == parameters


def life(parameters, role, aborted_at, stock=False):
    """How the request ends, and the transfers that the ranks are given. Each of them succeeds."""
    with unchecked(stock):
        server, transfers = server_with_request(copy.deepcopy(parameters), role), []
        server.endings["a"] = Ending.WAITS
        for number in range(4):
            if number == aborted_at:
                server.abort("a")
            step = server.scheduler.schedule()
            metadata = step.kv_connector_metadata
            pulls = [pull for pulls in metadata.reqs_to_recv.values() for pull in pulls.values()]
            sends = list(metadata.reqs_to_send.values())
            transfers += [("pull", p.transfer_id, p.remote_engine_id, p.remote_bootstrap_addr) for p in pulls]
            transfers += [("send", transfer_id) for transfer_id, _ in sends]
            report = stages.report(
                finished_recving={"a" for pull in pulls if pull.local_block_ids},
                finished_sending={"a" for _, blocks in sends if blocks},
            )
            server.end_step(step, report)
    return server.is_idle, server.endings["a"], transfers


@settings(max_examples=300)
@given(
    any_parameters() | ODD,
    st.sampled_from(["kv_consumer", "kv_producer", "kv_both"]),
    st.sampled_from([None, 0, 1]),
)
@example({"do_remote_prefill": True, "do_remote_decode": True}, "kv_consumer", None)
@example("text", "kv_consumer", None)
@example(PULL, "kv_consumer", None)
@example({**PULL, "do_remote_decode": True}, "kv_both", None)
@example({"do_remote_decode": True, "transfer_id": "t"}, "kv_producer", None)
def test_any_parameters_end_well_and_transfer_whatever_stock_transfers(parameters, role, aborted_at):
    is_idle, ending, transfers = life(parameters, role, aborted_at)
    assert is_idle
    assert ending is not Ending.WAITS or aborted_at is not None
    try:
        stock_is_idle, stock_ending, stock_transfers = life(parameters, role, aborted_at, stock=True)
    except (AssertionError, AttributeError, KeyError, TypeError):
        return
    # A peer can make only a transfer that is named by text.
    possible = [each for each in stock_transfers if each[1] and all(isinstance(name, str) for name in each)]
    assert set(possible) <= set(transfers)
    if stock_is_idle and possible and possible == stock_transfers:
        assert (ending, transfers) == (stock_ending, stock_transfers)
