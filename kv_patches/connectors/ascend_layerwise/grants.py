"""Lets a decode rank know who may write its blocks, since a prefill rank asks it first.

1. A prefill rank names the loads of a layer, unless its last question has named them all. Its writes are
   synchronous, so until its next question it writes no other load.
2. The decode rank answers with those that are over, which are then not written. A load is over when all of
   its signals have come, when the rank has given it up, or if it is from before the server's restart.
3. A load that has been given up, and that no prefill rank's last question names, cannot be written any more.
4. A stock prefill rank does not ask. So a decode rank relies on rule 3 only once it has been asked, and
   never again after a done signal that no question has announced.
"""

import os
import socket
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from kv_patches.connectors.ascend_mooncake import questions
from kv_patches.runtime import logger

MAY_WRITE = "kv-patches: may these loads be written?"
START_DIGITS = 8
"""The first characters of a load's name, which are new at each start of its decode server."""
REMEMBERED = 1 << 14


class Grants:
    """One decode rank's. Its listener notes a question before it answers, so `give_up` needs no lock."""

    def __init__(self, listener: object) -> None:
        self._named: dict[str, frozenset[str]] = {}
        self._complete: OrderedDict[str, None] = OrderedDict()
        self._given_up: set[str] = set()
        self._has_stock_writer = False
        self.start = ""
        """How the names of this server's loads begin, once the rank has had one."""

    def answer(self, writer: str, names: list[str]) -> list[str]:
        self._named[writer] = frozenset(names)
        return [
            name
            for name in names
            if name in self._complete or name in self._given_up or not name.startswith(self.start)
        ]

    def note_done_signal(self, name: str) -> None:
        self._has_stock_writer |= not self._is_named([name])

    def note_complete(self, name: str) -> None:
        self._complete[name] = None
        if len(self._complete) > REMEMBERED:
            self._complete.popitem(last=False)

    @property
    def knows_writers(self) -> bool:
        return bool(self._named) and not self._has_stock_writer

    def give_up(self, names: Collection[str]) -> bool:
        """Refuses these names from now on. Returns whether nobody can still write under them."""
        self._given_up.update(names)
        return not self._is_named(names)

    def _is_named(self, names: Collection[str]) -> bool:
        return any(not named.isdisjoint(names) for named in list(self._named.values()))


class Permits:
    """One prefill rank's."""

    def __init__(self, config: Any) -> None:
        ranks, devices = config.parallel_config, os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        server = socket.gethostname(), devices, config.kv_transfer_config.kv_port
        self._writer = repr((*server, ranks.data_parallel_rank, ranks.rank))
        """Unlike the engine id it outlasts a restart, so that a question replaces the dead rank's last."""
        self._peers: dict[tuple[str, int], questions.AskedPeer] = {}
        self._granted: dict[tuple[str, int], set[str]] = {}

    def refused(self, rank: tuple[str, int], names: set[str]) -> set[str]:
        """Those of the names that must not be written to that decode rank now."""
        if names <= self._granted.get(rank, set()):
            return set()
        peer = self._peers.setdefault(rank, questions.AskedPeer(*rank))
        try:
            answer = peer.ask(questions.ANSWER_S, MAY_WRITE, self._writer, list(names))
        except ConnectionError as error:
            logger.warning("%s, so its %d loads fail", error, len(names))
            answer = list(names)
        refused = set(answer) if isinstance(answer, list) else set()
        self._granted[rank] = names - refused
        return refused
