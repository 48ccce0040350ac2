"""Up to vLLM 0.28, NIXL pairs ranks and blocks as if every rank had every token. With DCP each has a share.

So a hand-off is loaded only if neither server has DCP, or both have the same TP, DCP and interleave. A
patched server says what it has. Of a stock one, the hand-off shows the TP, and its number of blocks shows
the DCP once the server has given its block size. Nothing shows its interleave.
"""

from typing import Any

from kv_patches.engine.added_fields import DCP
from kv_patches.transfer.handoff.fields import Params


class TokenShares:
    def __init__(self, parallel: Any, is_mapped: bool) -> None:
        """`is_mapped` holds on the releases whose connector maps one DCP to another itself."""
        self._tp, self._is_mapped = parallel.tensor_parallel_size, is_mapped
        self._dcp = 1 if is_mapped else parallel.decode_context_parallel_size
        shares = f"DCP {self._dcp} with interleave {parallel.cp_kv_cache_interleave_size}"
        self._own = shares if self._dcp > 1 else "no DCP"

    def statement(self) -> Params:
        return {} if self._is_mapped else {DCP: self._own}

    def layout(self) -> dict[str, str]:
        """The same for the push connector, whose prefill server compares the two."""
        own = f"TP {self._tp} and {self._own}" if self._dcp > 1 else self._own
        return {} if self._is_mapped else {"the DCP layout": own}

    def mismatch(self, params: Params) -> str | None:
        theirs, tp = params.get(DCP) or self._own, params.get("tp_size") or self._tp
        if self._is_mapped or (theirs == self._own and (self._dcp == 1 or tp == self._tp)):
            return None
        peer = f"TP {tp} and {theirs}" if params.get(DCP) else f"TP {tp}"
        return (
            f"its server has {peer}, and this one TP {self._tp} and {self._own}. "
            "Give both the same, or use vLLM 0.29 or later, where NIXL maps DCP"
        )

    def is_in_doubt(self, params: Params) -> bool:
        """Whether more blocks than this server would need may be those of a smaller DCP."""
        return self._dcp > 1 and not params.get(DCP)

    def tokens_per_block(self, size_on_a_rank: int) -> int:
        """Of a peer with this server's DCP."""
        return size_on_a_rank * self._dcp
