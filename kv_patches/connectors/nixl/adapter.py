"""All that the package does to vLLM's NIXL connectors. The top row on a method is its outermost rule.

One hand-off passes the rows in this order:

1. Prefill scheduler, `request_finished`: the hand-off gains a lease, and the fingerprint of its prompt.
2. Decode scheduler, `gate_rows`: `NixlGate` checks the hand-off before any block is allocated.
3. Decode scheduler, `build_connector_meta`: the lease goes to the workers with the load.
4. Decode worker, `start_load_kv` and `_read_blocks_for_req`: its time starts, and its reads are posted.
5. NIXL's agent, `check_xfer_state`: a landed read stays in progress, and the rank asks about its lease.
6. Prefill scheduler, `_nixl_handshake_listener`: it answers whether the lease is held.
7. Decode worker, `get_finished`: the load ends. If it has failed, `load_failures.rows` tell the scheduler.
"""

from collections.abc import Iterator
from dataclasses import replace
from types import MethodType

from kv_patches.connectors.nixl import (
    blocks,
    expiry,
    failures,
    lease_field,
    leases,
    parameters,
    peers,
    reads,
    releases,
)
from kv_patches.connectors.nixl.agent_locks import AgentLocks
from kv_patches.connectors.nixl.blocks import SmallerBlocks
from kv_patches.connectors.nixl.failures import FailingLoads
from kv_patches.connectors.nixl.leases import GrantedLeases
from kv_patches.connectors.nixl.mamba import StateSlots, state_slots
from kv_patches.connectors.nixl.peers import PrefillPeers
from kv_patches.connectors.nixl.protocols import NixlWorker
from kv_patches.connectors.nixl.reads import Reads
from kv_patches.connectors.nixl.releases import Home
from kv_patches.connectors.nixl.time_limit import LoadDeadlines
from kv_patches.engine.children import CHILDREN_SEAMS
from kv_patches.engine.protocols import Scheduler
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Inner, Row, Target, members
from kv_patches.runtime.wrapping import add_rule
from kv_patches.transfer import abandoned_loads, load_failures, mamba_prompts, targets
from kv_patches.transfer.checksum.adapter import checksum_rows
from kv_patches.transfer.handoff.adapter import gate_rows

PARAMETERS, FAILURES, BLOCKS = parameters.PATCH, failures.PATCH, blocks.PATCH
LEASES, PEERS = leases.PATCH, peers.PATCH


def _connector(home: Home) -> Iterator[Row]:
    connector = home.connector
    yield from checksum_rows(connector)
    yield from abandoned_loads.rows(connector, LEASES)
    yield from gate_rows(connector, parameters.NixlGate, PARAMETERS)
    yield mamba_prompts.row(
        connector,
        home.scheduler,
        "_has_mamba",
        releases.CUT,
        BLOCKS,
        when=releases.CUTS_AFTER_THE_LOOKUP,
        even_if_it_loads=True,
    )
    yield connector.built(reads.poll_between_layers, LEASES, uses=("connector_worker", "save_kv_layer(...)"))


def _scheduler_half(home: Home) -> Iterator[Row]:
    def find(scheduler: Scheduler) -> list[object]:
        return [
            vars(each)["connector_scheduler"]
            for each in targets.instances_in(scheduler.connector, home.connector)
        ]

    half, leasing = home.scheduler, replace(home.scheduler, inside=(SCHEDULER, find))
    mamba = replace(half, when=half.when & releases.PAIRS_SCRATCH_SLOTS)

    yield leasing.each(
        "set_xfer_handshake_metadata(metadata)", GrantedLeases.note_agents, LEASES, rule=GrantedLeases
    )
    yield leasing.each(
        "_nixl_handshake_listener(encoded_data, ...)", GrantedLeases.listen, LEASES, rule=GrantedLeases
    )
    yield home.listener.wrap("zmq_ctx", leases.open_socket, LEASES)

    yield leasing.each("request_finished(request, ...)", GrantedLeases.grant, LEASES, rule=GrantedLeases)
    yield mamba.each("request_finished(...)", StateSlots.tell, BLOCKS, rule=state_slots)

    yield half.each("on_new_request(request)", expiry.renew_soon, LEASES, when=releases.RENEWS_LATE)

    build = "build_connector_meta(scheduler_output)"
    yield mamba.each(build, StateSlots.pair, BLOCKS, rule=state_slots)
    yield half.each(build, expiry.tell_the_time, LEASES, when=releases.TRUSTS_THE_SCHEDULERS_CLOCK)
    yield half.each(build, lease_field.add_to_step, LEASES)


def _worker(home: Home) -> Iterator[Row]:
    worker, start, post = home.worker, "start_load_kv(metadata)", "_read_blocks_for_req(req_id, meta)"

    # The lock is outermost, since the rules below call NIXL too.
    for seam in (start, "get_transfer_results() | get_finished()", "shutdown()"):
        yield worker.each(seam, AgentLocks.call, LEASES, rule=AgentLocks)
    for seam in ("unregister_kv_caches(...)", "restore_kv_caches(...)"):
        yield worker.each(seam, AgentLocks.call, LEASES, rule=AgentLocks, when=releases.SLEEPS)

    yield worker.each(start, LoadDeadlines.start, PEERS, rule=LoadDeadlines)
    yield worker.each(start, PrefillPeers.start, PEERS, rule=PrefillPeers)
    # The leases are sorted after their ends have been moved to this host's clock.
    yield worker.each(start, expiry.end_in_any_order, LEASES, when=releases.ENDS_LEASES_IN_ORDER)
    yield worker.each(start, expiry.use_own_clock, LEASES, when=releases.TRUSTS_THE_SCHEDULERS_CLOCK)
    yield worker.each(start, lease_field.take_from_step, LEASES)

    # An error in any rule below `LoadDeadlines` fails only the load.
    yield worker.each(post, LoadDeadlines.post, PEERS, rule=LoadDeadlines)
    yield worker.each(post, PrefillPeers.post, PEERS, rule=PrefillPeers)
    # `PrefillPeers` may put a load off and post it again, and its blocks must be paired only once.
    yield worker.each(post, SmallerBlocks.skip_the_hit, BLOCKS, rule=SmallerBlocks)
    yield worker.each(post, Reads.post, LEASES, rule=Reads)

    handshake, add = (
        "_nixl_handshake(host, port, remote_tp_size, expected_engine_id)",
        "add_remote_agent(nixl_agent_meta)",
    )
    yield worker.each(handshake, PrefillPeers.shake_hands, PEERS, rule=PrefillPeers)
    yield worker.each(add, SmallerBlocks.note_size, BLOCKS, rule=SmallerBlocks)
    yield worker.each(add, PrefillPeers.add_agent, PEERS, rule=PrefillPeers)
    yield worker.each(add, AgentLocks.add, LEASES, rule=AgentLocks)
    evicting = replace(worker, when=worker.when & releases.EVICTS_BUSY_ENGINES)
    yield evicting.each("_evict_stale_engines()", peers.keep_loading_engines, PEERS)
    yield evicting.each("_send_heartbeats(metadata)", peers.keep_renewed_engines, PEERS)

    yield worker.each(
        "_get_lease_lapsed_recvs(done_recving)",
        reads.prefer_answers_to_clocks,
        LEASES,
        when=releases.COMPARES_CLOCKS,
    )
    yield worker.each(
        "post_process_device_kv_on_receive(...)",
        blocks.rearrange_tokens_first,
        BLOCKS,
        when=releases.REARRANGES_IN_THE_OLD_ORDER,
    )
    yield worker.each("shutdown()", Reads.shut_down, LEASES, rule=Reads)
    yield worker.each("checkpoint_restore(...)", peers.end_handshakes_first, PEERS, when=releases.RESTORES)
    yield worker.each("checkpoint_restore(...)", _wrap_the_new_agent, LEASES, when=releases.RESTORES)
    yield worker.each("_pop_done_transfers(transfers)", Reads.pop_done, LEASES, rule=Reads)
    agent = Target("nixl._api:nixl_agent", inside=(worker, releases.agents_of), is_foreign=True)
    for name, rule in _ON_THE_AGENT.items():
        yield agent.each(name, rule, LEASES, rule=reads.through)


_ON_THE_AGENT: dict[str, Inner[object]] = {
    "prep_xfer_dlist": Reads.note_source,
    "release_dlist_handle": Reads.forget_source,
    "make_prepped_xfer": Reads.make,
    "transfer": Reads.transfer,
    "check_xfer_state": Reads.check,
    "release_xfer_handle": Reads.forget_read,
}


def _wrap_the_new_agent(inner: Inner[None], worker: NixlWorker) -> None:
    inner()
    state = reads.through(worker.nixl_wrapper, worker)
    for name, rule in _ON_THE_AGENT.items():
        add_rule(worker.nixl_wrapper, name, MethodType(rule, state), (0, 0))


def _failures(home: Home) -> Iterator[Row]:
    """These are innermost, since they put right what the worker itself does."""
    for seam, rule in (
        ("start_load_kv(metadata)", FailingLoads.keep_no_empty_loads),
        ("_handle_failed_transfer(req_id, handle)", FailingLoads.on_failure),
        ("_pop_done_transfers(transfers)", FailingLoads.hold_back),
        ("get_finished()", FailingLoads.finish),
    ):
        yield home.worker.each(seam, rule, FAILURES, rule=FailingLoads)
    yield from load_failures.rows(home.connector, FAILURES, LEASES)


def _used(home: Home) -> Iterator[Row]:
    """The other names that the rules touch."""
    half, worker, metadata = home.scheduler, home.worker, home.metadata
    parallel = ("tensor_parallel_size", "decode_context_parallel_size", "cp_kv_cache_interleave_size")
    yield half.used(
        PARAMETERS,
        uses=(
            "vllm_config",
            "block_size",
            "use_host_buffer",
            "_is_hma_required",
            "blocks_per_sw",
            *members("vllm.config.parallel:ParallelConfig", *parallel),
        ),
    )
    yield half.used(LEASES, BLOCKS, uses=("_reqs_need_recv", SCHEDULER.seam("requests"), *CHILDREN_SEAMS))
    yield half.used(LEASES, uses=["_heartbeat_interval"], when=releases.RENEWS_LATE)
    spec = members("vllm.v1.kv_cache_interface:MambaSpec", "num_speculative_blocks", "mamba_cache_mode")
    yield half.used(BLOCKS, uses=("kv_cache_config", *spec), when=releases.PAIRS_SCRATCH_SLOTS)
    yield worker.used(
        FAILURES,
        LEASES,
        uses=("_recving_metadata", "_recving_transfers", "_failed_recv_reqs", "nixl_wrapper"),
    )
    yield worker.used(LEASES, uses=("_reqs_to_send", "use_host_buffer", "device_id", "vllm_config"))
    yield worker.used(PEERS, uses=releases.RECONNECTING)
    yield worker.used(PEERS, uses=("_engine_last_active", "_engine_ttl"), when=releases.EVICTS_BUSY_ENGINES)
    yield worker.used(
        BLOCKS,
        uses=(
            "block_size",
            "_physical_blocks_per_logical_kv_block",
            "_attention_kv_caches | device_kv_caches",
        ),
    )
    remote = members("RemoteMeta", "block_ids", "engine_id", "request_id", "host", "port")
    handshake = ("NixlHandshakePayload.agent_metadata_bytes", "NixlAgentMetadata.agent_metadata")
    load = ("NixlConnectorMetadata.reqs_to_recv", "ReqMeta.local_block_ids", "ReqMeta.remote")
    yield metadata.used(PARAMETERS, LEASES, uses=(*load, *remote, *handshake))
    for seam, when in releases.probed(home):
        yield metadata.used(PARAMETERS, BLOCKS, PEERS, uses=[seam], when=when)


ROWS = (
    *(
        row
        for home in releases.PULLING
        for rows in (_connector, _scheduler_half, _worker, _failures, _used)
        for row in rows(home)
    ),
    *_failures(releases.PUSHING),
)
