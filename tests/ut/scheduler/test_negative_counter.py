import pytest

pytestmark = pytest.mark.patch("scheduler.negative-counter")


@pytest.fixture
def make_server():
    from kv_patches.verify.scheduler.negative_counter import Server

    return Server


def counted(server):
    """The prompt's tokens in Prometheus, by their source."""
    by_source = server.logger.counter_prompt_tokens_by_source
    return {source: counters[0]._value.get() for source, counters in by_source.items()}


def test_the_api_server_outlives_a_failed_load(make_server):
    server = make_server("fail")
    server.fail_a_load()
    assert server.finish_reason == "error"


def test_a_load_that_failed_and_was_computed_counts_as_computed(make_server):
    server = make_server("recompute")
    server.fail_a_load()
    server.step()
    server.step()
    assert server.finish_reason == "length"
    assert counted(server) == {"local_compute": 13, "local_cache_hit": 0, "external_kv_transfer": 0}


def test_the_api_server_outlives_a_load_after_a_preemption(make_server):
    server = make_server()
    server.load_after_a_preemption()
    assert server.finish_reason == "length"
    assert sum(counted(server).values()) == 13


def test_an_ordinary_load_is_counted_as_on_stock(make_server):
    server = make_server()
    server.offer = (8, False)
    server.step()
    assert counted(server) == {"local_compute": 5, "local_cache_hit": 0, "external_kv_transfer": 8}
