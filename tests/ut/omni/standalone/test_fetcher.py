import queue
import threading

import pytest

from kv_patches.omni.standalone.fetcher import PayloadFetcher

DEAD, ALIVE = ("127.0.0.1", 1), ("127.0.0.1", 2)


class Senders:
    """Scripted: DEAD never answers, and ALIVE has what is in `payloads`."""

    def __init__(self):
        self.payloads, self.asked, self.delivered = {}, queue.Queue(), queue.Queue()
        self.end, self.threads = threading.Event(), set()
        self.fetcher = PayloadFetcher(self.fetch, lambda *delivery: self.delivered.put(delivery))

    def fetch(self, sender, key):
        self.threads.add(threading.current_thread())
        self.asked.put(key)
        if sender == DEAD:
            self.end.wait(30)
        payload = self.payloads.pop(key, None)
        if isinstance(payload, Exception):
            self.payloads[key] = "second try"
            raise payload
        return payload


@pytest.fixture
def senders():
    senders = Senders()
    yield senders
    senders.end.set()
    senders.fetcher.close()


def test_neither_a_dead_sender_nor_a_missing_payload_holds_up_another_request(senders):
    senders.fetcher.start("a", DEAD, "lost")
    senders.fetcher.start("b", ALIVE, "used")
    assert {senders.asked.get(timeout=10), senders.asked.get(timeout=10)} <= {"lost", "used"}
    senders.payloads["key"] = "payload"
    senders.fetcher.start("c", ALIVE, "key")
    assert senders.delivered.get(timeout=10) == ("c", "payload")


def test_a_sender_is_asked_until_it_has_the_payload_even_after_an_error(senders):
    senders.fetcher.start("a", ALIVE, "key")
    assert [senders.asked.get(timeout=10) for _ in range(3)] == ["key"] * 3
    senders.payloads["key"] = RuntimeError("the connector failed")
    assert senders.delivered.get(timeout=10) == ("a", "second try")


def test_a_request_that_is_registered_again_is_fetched_once(senders):
    senders.payloads.update(key="payload", other="other payload")
    senders.fetcher.start("a", ALIVE, "key")
    assert senders.delivered.get(timeout=10) == ("a", "payload")
    senders.fetcher.start("a", ALIVE, "key")
    senders.fetcher.start("b", ALIVE, "other")
    assert senders.delivered.get(timeout=10) == ("b", "other payload")
    assert list(senders.asked.queue) == ["key", "other"]


def test_nothing_is_kept_for_a_forgotten_request(senders):
    senders.fetcher.start("a", ALIVE, "never")
    senders.asked.get(timeout=10)
    senders.fetcher.forget("a")
    [thread] = senders.threads
    thread.join(10)
    assert not thread.is_alive()
    assert (senders.fetcher._fetches, senders.fetcher._senders) == ({}, {})
