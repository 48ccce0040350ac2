"""Sends prompts through vllm-ascend's connector and the real Mooncake engine, and prints what went wrong.

It runs in a process of its own, since it loads the plugin and stand-ins that servers must not inherit.
"""

import json
from contextlib import closing

from kv_patches.verify.harness import host
from kv_patches.verify.harness.dcp.copy_engine import CopyEngine


class TcpEngine(CopyEngine):
    """Each side has a transfer engine, which knows only that side's memory."""

    def __init__(self, engines):
        super().__init__()
        self.engines = engines

    def get_rpc_port(self):
        return self.engines["kv_producer"].get_rpc_port()

    def add(self, tensor, owner):
        super().add(tensor, owner)
        engine, (start, end, _) = self.engines[owner.worker.kv_role], self.regions[-1]
        assert engine.register_memory(start, end - start) == 0

    def close(self):
        for start, _, owner in self.regions:
            assert self.engines[owner.worker.kv_role].unregister_memory(start) == 0

    def copy(self, session, local, remote, lengths):
        return self.engines["kv_consumer"].batch_transfer_sync_read(session, local, remote, lengths)


def start_engines():
    from mooncake.engine import TransferEngine

    engines = {"kv_producer": TransferEngine(), "kv_consumer": TransferEngine()}
    for engine in engines.values():
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    return engines


def main():
    host.prepare()
    from kv_patches.verify.harness.dcp.deployment import deploy
    from tests.ut.dcp.layouts import GQA, GQA_MAMBA, MLA, MLA_MAMBA, SPARSE, runnable, side

    faults, engines = {}, start_engines()
    for model, prefill, decode in runnable(
        [
            (MLA, side(2), side(2, 2)),
            (MLA, side(4, 2), side(4, 4)),
            (MLA, side(2, 2, pp=2), side(2, 2)),
            (MLA, side(2, 2, block_size=16), side(2)),
            (SPARSE, side(2, 2), side(1)),
            (SPARSE, side(2), side(2, 2)),
            (MLA_MAMBA, side(2, 2), side(2)),
            (MLA_MAMBA, side(4, 4, pp=2), side(2, 2)),
            (GQA, side(2, pp=2), side(1)),
            (GQA_MAMBA, side(4, 2), side(1)),
        ]
    ):
        with (
            closing(TcpEngine(engines)) as transport,
            deploy(model, prefill, decode, transport=transport) as deployment,
        ):
            found = deployment.transfer(75).faults or deployment.transfer(75, cached=32).faults
        faults[f"{model}, {prefill} to {decode}"] = found
    print(json.dumps(faults))


if __name__ == "__main__":
    main()
