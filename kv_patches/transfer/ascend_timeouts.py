"""Has an error of vllm-ascend's transfer engine mean that the transfer has stopped.

Mooncake's Python binding returns -1 after `MC_TRANSFER_TIMEOUT`, 30 s by default, and cancels nothing. The
Ascend transport goes on for longer: it gives up after `ASCEND_TRANSFER_TIMEOUT`, disconnects, and tries once
more. By then the connector has freed the blocks that this second try writes.

The transport runs a batch for one rank as a whole, and fails it only after it has disconnected. So the engine
is built with no timeout in the binding, and each result is the transport's own.
"""

import os

from kv_patches.runtime import Inner, Patch, Row, Target

SHORTEST_S = 5.0
"""The binding never gives up sooner."""
_BINDING, _NEVER = "MC_TRANSFER_TIMEOUT", str(10**9)
_TRIES, _DISCONNECT_S = 2, 1.0


def longest_transfer_s() -> float:
    """The longest that the Ascend transport takes to end a transfer or disconnect, by its own settings."""
    settings = (os.environ.get(f"ASCEND_{name}_TIMEOUT", "") for name in ("CONNECT", "TRANSFER"))
    return _TRIES * (sum(int(ms) / 1000 if ms.isdecimal() else 10.0 for ms in settings) + _DISCONNECT_S)


def _build_engine(get: Inner[object], owner: object) -> object:
    """Builds a transfer engine with a timeout that outlasts the Ascend transport's own.

    The binding reads the variable once for each engine, and other engines keep the operator's value.
    """
    given, os.environ[_BINDING] = os.environ.get(_BINDING), _NEVER
    try:
        return get()
    finally:
        if given is None:
            os.environ.pop(_BINDING, None)
        else:
            os.environ[_BINDING] = given


def row(*patches: Patch | str) -> Row:
    owner = Target("vllm_ascend.distributed.kv_transfer.utils.mooncake_transfer_engine:GlobalTE")
    return owner.wrap("get_transfer_engine(...)", _build_engine, *patches)
