"""NIXL's library: the real one over TCP on loopback where it is installed, and otherwise a memory copy."""

import ctypes
import importlib
import importlib.util
import os
from types import SimpleNamespace
from typing import Any

IS_INSTALLED = importlib.util.find_spec("nixl") is not None

Span = tuple[int, int]
"""An address and a length."""


def real_agent(name: str) -> Any:
    """It has no thread of its own, so nothing moves unless it is polled."""
    os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
    api = importlib.import_module("nixl._api")
    return api.nixl_agent(name, api.nixl_agent_config(enable_prog_thread=False, capture_telemetry=True))


class CopyingAgent:
    """As much of `nixl_agent` as a `Link` passes on."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _nothing(self, *args: object, **kwargs: object) -> None:
        pass

    register_memory = deregister_memory = release_dlist_handle = release_xfer_handle = _nothing
    remove_remote_agent = _nothing

    def get_agent_metadata(self) -> bytes:
        return self._name.encode()

    def add_remote_agent(self, metadata: bytes) -> bytes:
        return metadata

    def get_reg_descs(self, descs: Any, mem_type: str) -> Any:
        return descs

    get_xfer_descs = get_reg_descs

    def prep_xfer_dlist(self, agent_name: str, descs: Any, *args: object, **kwargs: object) -> list[Span]:
        spans = []
        for address, length, _, *run in (map(int, each) for each in descs):
            stride, count = run or (0, 1)  # The newest releases describe a run of blocks in one row.
            spans += [(address + index * stride, length) for index in range(count)]
        return spans

    def make_prepped_xfer(
        self, operation: str, local: list[Span], local_ids: Any, remote: list[Span], remote_ids: Any
    ) -> list[tuple[Span, Span]]:
        pairs = [(local[ours], remote[theirs]) for ours, theirs in zip(local_ids, remote_ids, strict=True)]
        return pairs if operation == "READ" else [(theirs, ours) for ours, theirs in pairs]

    def transfer(self, pairs: list[tuple[Span, Span]]) -> None:
        for (to, length), (source, _) in pairs:
            ctypes.memmove(to, source, length)

    def check_xfer_state(self, handle: object) -> str:
        return "DONE"

    def get_xfer_telemetry(self, handle: object) -> object:
        return SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=1, descCount=1)

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        return {}
