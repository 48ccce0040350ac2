import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("vllm.utils.hashing")

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT as EMPTY

from kv_patches.verify.harness.reports.decoder import Decoder, Ending
from kv_patches.verify.harness.reports.stages import output
from tests.ut.heap import strings_reachable_from

pytestmark = pytest.mark.patch("worker.rank-count")
KINDS = ("finished_sending", "finished_recving")


def merge(aggregator, *outputs, **options):
    return aggregator.aggregate(list(outputs), **options).kv_connector_output


@given(st.data(), st.integers(1, 8), st.sampled_from(KINDS))
def test_a_transfer_finishes_in_the_step_in_which_its_last_rank_first_reports(data, ranks, kind):
    # For each request and rank, the steps in which it reports. None repeats after the end.
    firsts = data.draw(st.lists(st.lists(st.integers(0, 5), min_size=ranks, max_size=ranks), max_size=4))
    steps = {
        str(request): [{first} | data.draw(st.sets(st.integers(first, max(own)))) for first in own]
        for request, own in enumerate(firsts)
    }
    aggregator = KVOutputAggregator(ranks)
    for step in range(6):
        outputs = [
            output(**{kind: {name for name in steps if step in steps[name][rank]}}) for rank in range(ranks)
        ]
        expected = {str(request) for request, own in enumerate(firsts) if max(own) == step}
        assert (getattr(merge(aggregator, *outputs), kind) or set()) == expected
    assert not strings_reachable_from(aggregator) & steps.keys()


def test_a_send_and_a_load_of_one_request_are_counted_apart():
    aggregator = KVOutputAggregator(2)
    merge(aggregator, output(finished_sending={"a"}), output(finished_recving={"a"}))
    merged = merge(aggregator, output(finished_sending={"a"}, finished_recving={"a"}), output())
    assert (merged.finished_sending, merged.finished_recving) == (None, {"a"})


def test_a_repeat_costs_the_rest_of_the_report_nothing():
    aggregator = KVOutputAggregator(2)
    merge(aggregator, output(), output(finished_recving={"a"}))
    again = output(finished_recving={"a", "b"}, invalid_block_ids={4})
    merged = merge(aggregator, output(finished_recving={"b"}), again)
    assert (merged.finished_recving, merged.invalid_block_ids) == ({"b"}, {4})
    assert again.kv_connector_output.finished_recving == {"a", "b"}


def test_a_request_can_load_again_and_needs_every_rank_again():
    aggregator, loaded = KVOutputAggregator(2), {"finished_recving": {"a"}}
    for _ in range(2):
        assert not merge(aggregator, output(**loaded), output()).finished_recving
        assert merge(aggregator, output(), output(**loaded)).finished_recving == {"a"}


def test_ranks_beyond_the_expected_count_do_not_count_towards_the_next_transfer():
    aggregator, loaded = KVOutputAggregator(2), {"finished_recving": {"a"}}
    assert merge(aggregator, output(**loaded), output(**loaded), output(**loaded)).finished_recving == {"a"}
    assert not merge(aggregator, output(**loaded), output(), output()).finished_recving


def test_a_connector_that_expects_more_reports_than_ranks_gets_each_counted():
    aggregator, saved = KVOutputAggregator(4), {"finished_sending": {"a"}}
    assert not merge(aggregator, output(**saved), output(**saved)).finished_sending
    assert merge(aggregator, output(**saved), output(**saved)).finished_sending == {"a"}


def test_a_worker_can_still_change_the_expected_count():
    merged = merge(KVOutputAggregator(2), output(finished_sending={"a"}, expected_finished_count=1), output())
    assert merged.finished_sending == {"a"}


@pytest.mark.parametrize("output_rank", [0, 1])
def test_the_shared_empty_output_is_never_modified(output_rank):
    outputs = [output(invalid_block_ids={1})] * 2
    outputs[output_rank] = EMPTY
    try:
        assert merge(KVOutputAggregator(2), *outputs, output_rank=output_rank).invalid_block_ids == {1}
        assert EMPTY.kv_connector_output is None
    finally:
        EMPTY.kv_connector_output = None


def test_nothing_is_counted_while_the_output_rank_has_yet_to_sample():
    aggregator, saved = KVOutputAggregator(2), {"finished_sending": {"a"}}
    assert aggregator.aggregate([output(**saved), None], output_rank=1) is None
    assert not merge(aggregator, output(), output(**saved), output_rank=1).finished_sending


def test_a_rank_without_output_is_a_rank_without_news():
    merged = merge(KVOutputAggregator(1), None, output(finished_sending={"a"}), output_rank=1)
    assert merged.finished_sending == {"a"}


def test_one_ranks_failure_reaches_the_scheduler_before_the_load_finishes():
    decoder, aggregator = Decoder(policy="recompute"), KVOutputAggregator(2)
    [blocks] = decoder.admit("a")
    decoder.hear(merge(aggregator, output(), output(finished_recving={"a"}, invalid_block_ids=set(blocks))))
    assert decoder.endings["a"] is Ending.WAITS
    decoder.hear(merge(aggregator, output(finished_recving={"a"}), output()))
    assert decoder.endings["a"] is Ending.RECOMPUTED


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_kept_for_a_request_that_is_gone(kind):
    decoder, aggregator = Decoder(), KVOutputAggregator(2)
    decoder.hear(merge(aggregator, output(**{kind: {"gone"}}), output()))
    assert "gone" not in strings_reachable_from(aggregator)


def test_a_late_repeat_does_not_count_towards_the_next_load():
    decoder, aggregator, loaded = Decoder(), KVOutputAggregator(2), {"finished_recving": {"a"}}
    decoder.hear(merge(aggregator, output(**loaded), output()))
    decoder.admit("a")
    decoder.hear(merge(aggregator, output(), output(**loaded)))
    assert decoder.endings["a"] is Ending.WAITS


def test_the_count_of_an_aborted_load_lasts_until_the_load_ends():
    decoder, aggregator, loaded = Decoder(), KVOutputAggregator(2), {"finished_recving": {"a"}}
    decoder.admit("a")
    decoder.abort("a")
    decoder.hear(merge(aggregator, output(**loaded), output()))
    assert not decoder.is_idle
    decoder.hear(merge(aggregator, output(), output(**loaded)))
    assert decoder.is_idle
