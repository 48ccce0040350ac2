"""One hand-off between the workers of two MLA servers with DCP, which the scripted model does not have."""

from dataclasses import dataclass, field, replace

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as module

from kv_patches.connectors.mooncake.pairing import Sharding
from kv_patches.verify.harness.mooncake.fleet import SETUP, MooncakeFleet
from kv_patches.verify.harness.mooncake.network import make_bootstrap_server
from kv_patches.verify.harness.mooncake.ranks import FLAT_BLOCKS, CacheShape, MooncakeRank
from kv_patches.verify.harness.mooncake.transport import DataPath

BLOCK_SIZE, TOKENS, PORT = 16, 64, 1
MLA = CacheShape(heads=1, is_mla=True)


@dataclass
class RanksAfterPull:
    """Each is a set of TP ranks."""

    finished: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    wrong: set[int] = field(default_factory=set)
    """Decode ranks that finished with no error and with other tokens' KV."""
    written: set[int] = field(default_factory=set)
    released: set[int] = field(default_factory=set)
    """Of the prefill side."""


class ShardedRank(MooncakeRank):
    """Its share of the prompt is in blocks 1, 2, 3 and so on."""

    def __init__(self, fleet: MooncakeFleet, role: str, sharding: Sharding, rank: int) -> None:
        transfer = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": role}
        setup = replace(SETUP, block_size=BLOCK_SIZE, tp=sharding.tp, transfer=transfer)
        super().__init__(setup, MLA, rank, 0, PORT, DataPath(fleet.network))
        _, dcp, interleave = sharding
        parallel = self.worker.vllm_config.parallel_config
        parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size = dcp, interleave
        tokens = [token for token in range(TOKENS) if token // interleave % dcp == rank % dcp]
        self.states, self.slots = np.array([tokens, tokens]).T, BLOCK_SIZE + np.arange(len(tokens))

    def start(self, has_blocks: bool, loads: bool) -> None:
        table = list(range(1, 1 + len(self.slots) // BLOCK_SIZE * has_blocks))
        source = {"remote_engine_id": "kv_producer", "remote_bootstrap_addr": f"http://127.0.0.1:{PORT}"}
        metadata, blocks = module.MooncakeConnectorMetadata(), table if FLAT_BLOCKS or not table else [table]
        metadata.add_new_req("a", blocks, {"transfer_id": "a", **source}, load_remote_cache=loads)
        self.connector.bind_connector_metadata(metadata)
        self.connector.start_load_kv(None)


class ShardedPair(MooncakeFleet):
    def __init__(self, prefill: Sharding, decode: Sharding) -> None:
        super().__init__()
        self.network.bootstrap_servers[PORT] = make_bootstrap_server(PORT)
        self.prefill = [ShardedRank(self, "kv_producer", prefill, rank) for rank in range(prefill.tp)]
        self.decode = [ShardedRank(self, "kv_consumer", decode, rank) for rank in range(decode.tp)]

    def transfer(self) -> RanksAfterPull:
        for rank in self.prefill:
            rank.write(rank.slots, rank.states)
            # The scheduler names a request once when it allocates, and again when its KV is ready.
            rank.start(has_blocks=False, loads=False)
            rank.start(has_blocks=True, loads=False)
        before = [rank.read(rank.slots) for rank in self.decode]
        for rank in self.decode:
            rank.start(has_blocks=True, loads=True)
        self.loop.advance(5)
        outcome = RanksAfterPull()
        outcome.released = {
            at for at, rank in enumerate(self.prefill) if rank.connector.get_finished(set())[0]
        }
        for at, rank in enumerate(self.decode):
            if rank.connector.get_finished(set())[1]:
                outcome.finished.add(at)
            if (rank.read(rank.slots) != before[at]).any():
                outcome.written.add(at)
            if rank.connector.get_block_ids_with_load_errors():
                outcome.failed.add(at)
            elif at in outcome.finished and (rank.read(rank.slots) != rank.states[:, None]).any():
                outcome.wrong.add(at)
        return outcome
