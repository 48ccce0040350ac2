"""The bound on the label `peer`, whose values come from requests."""

import itertools
from types import SimpleNamespace

import pytest

from kv_patches.runtime import board, peers
from kv_patches.runtime.peers import KEPT_SECONDS, LIMIT, OTHER, TURN_SECONDS


class Table:
    def __init__(self):
        self.now, self._peers, self._numbers = 0, peers.PeerTable(), itertools.count()

    def count(self, outcome, host, engine_id=None):
        params = {"remote_host": host, "remote_port": 1, "remote_engine_id": engine_id or host}
        self._peers.count(outcome, params)

    def flood(self, outcome, turns, engine_id=None):
        """New addresses, which come first in each turn. Returns every label that was ever shown."""
        seen = set()
        for _ in range(turns):
            self.now += TURN_SECONDS
            for _ in range(5):
                self.count(outcome, f"made-up-{next(self._numbers)}", engine_id)
            seen |= shown().keys()
        return seen


@pytest.fixture
def table(monkeypatch):
    table = Table()
    monkeypatch.setattr(peers, "BOARD", board.Board())
    monkeypatch.setattr(peers, "time", SimpleNamespace(monotonic=lambda: table.now))
    return table


def shown():
    counts = {}
    for (_, peer, outcome), count in peers.loads_in_server():
        if count:
            counts.setdefault(peer, {})[outcome] = count
    return counts


@pytest.mark.parametrize("host", ["10.0.0.4", "fd00::4", "prefill-0.prefill.llm.svc.cluster.local", "h" * 94])
def test_an_address_is_shown_whole(table, host):
    table.count("failed", host)
    assert shown() == {f"{host}:1": {"failed": 1}}


@pytest.mark.parametrize(
    "params",
    [
        *(None, "text", [], {}, {"remote_host": None, "remote_port": None}),
        *(
            {"remote_host": host, "remote_port": 1}
            for host in ("h" * 95, 'a"b', "a\nb", "\ud800", "é", {"a": 1})
        ),
        *({"remote_bootstrap_addr": each} for each in (OTHER, 7, "a:1\n", "http://user:secret@host:1")),
    ],
)
def test_what_is_no_plain_address_is_counted_as_other(table, params):
    peers.PeerTable().count("failed", params)
    assert shown() == {OTHER: {"failed": 1}}


def test_made_up_addresses_are_bounded_at_a_time_and_over_time(table):
    assert len(table.flood("failed", 200)) <= LIMIT + 1 + 200
    assert len(shown()) == LIMIT + 1


def test_made_up_addresses_do_not_displace_a_quiet_peer(table):
    table.count("arrived", "real")
    table.flood("failed", 2 * LIMIT)
    assert shown()["real:1"] == {"arrived": 1}


def test_a_new_peer_gets_a_place_in_the_middle_of_a_flood_and_starts_at_zero(table):
    table.flood("failed", LIMIT)
    table.count("arrived", "real")
    assert shown()["real:1"] == {"arrived": 1}


def test_other_spellings_of_one_peer_neither_displace_another_nor_keep_it_out(table):
    table.count("arrived", "old")
    table.flood("arrived", 2 * LIMIT, engine_id="spelled")
    table.count("arrived", "new")
    assert {"old:1", "new:1"} <= shown().keys()


def test_a_peer_that_never_answers_keeps_its_place_while_it_is_asked(table):
    for _ in range(20):
        table.count("failed", "unreachable")
        table.flood("failed", 10)
    assert shown()["unreachable:1"] == {"failed": 20}


def test_peers_that_have_gone_make_room_and_those_in_use_do_not(table):
    for number in range(LIMIT):
        table.count("arrived", f"pod-{number}")
    table.count("arrived", "new")
    assert shown()[OTHER] == {"arrived": 1}
    table.now += KEPT_SECONDS
    table.count("arrived", "pod-0")
    table.count("arrived", "new")
    assert [name in shown() for name in ("pod-0:1", "pod-1:1", "new:1")] == [True, False, True]
