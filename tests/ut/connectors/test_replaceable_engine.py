import itertools
import threading

import pytest

from kv_patches.transfer.replaceable_engine import ReplaceableEngine


@pytest.fixture
def library():
    class Engine:
        ports, registered = itertools.count(1), {}
        """The regions of each engine that is open, by its port."""

        def __init__(self):
            self.port = next(self.ports)
            self.registered[self.port] = set()

        def __del__(self):
            self.registered.pop(self.port, None)

        def initialize(self, *arguments):
            return 0

        def get_rpc_port(self):
            return self.port

        def get_engine(self):
            return self

        def batch_register_memory(self, addresses, lengths):
            self.registered[self.port].update(addresses)
            return 0

        def batch_unregister_memory(self, addresses):
            self.registered[self.port].difference_update(addresses)
            return 0

        def batch_transfer_sync_write(self, during):
            during(self)
            return 0

    return Engine


def started(library, protocol="rdma"):
    engine = ReplaceableEngine(library)
    engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, "")
    engine.batch_register_memory([100, 200], [8, 8])
    return engine


def test_a_method_that_its_caller_has_kept_goes_to_the_new_engine(library):
    engine = started(library)
    port = engine.get_rpc_port
    assert engine.replace() == port() == 2
    engine.close_old()
    assert library.registered == {2: {100, 200}}


def test_memory_that_a_sleeping_server_gives_up_is_registered_with_no_engine(library):
    engine = started(library)
    engine.batch_unregister_memory([100])
    engine.replace()
    assert library.registered == {1: {200}, 2: {200}}
    engine.batch_unregister_memory([200])
    assert library.registered == {1: set(), 2: set()}


def test_an_engine_is_not_closed_under_a_call(library):
    engine, seen = started(library), []
    closing = threading.Thread(target=engine.close_old)

    def during(_):
        engine.replace()
        closing.start()
        closing.join(0.1)
        seen.append(set(library.registered[1]))

    engine.batch_transfer_sync_write(during)
    closing.join()
    assert seen == [{100, 200}]
    assert list(library.registered) == [2]


def test_an_engine_that_stays_open_is_an_error(library):
    engine, kept = started(library), []
    engine.batch_transfer_sync_write(kept.append)
    engine.replace()
    with pytest.raises(RuntimeError, match="stays open"):
        engine.close_old()
    assert not engine.can_be_replaced


def test_a_port_that_peers_remember_is_not_used_again(library):
    library.ports = iter([1, 2, 1, 3])
    engine = started(library)
    engine.replace()
    engine.close_old()
    with pytest.raises(RuntimeError, match="port 1 again"):
        engine.replace()
    assert (engine.get_rpc_port(), engine.replace()) == (2, 3)


def test_an_engine_is_not_replaced_where_closing_it_would_stop_no_write(library, monkeypatch):
    lent = started(library)
    assert lent.can_be_replaced
    lent.get_engine()
    assert not lent.can_be_replaced
    assert not started(library, "nvlink").can_be_replaced
    monkeypatch.setenv("MC_FORCE_MNNVL", "1")
    assert not started(library).can_be_replaced
