"""All that the package does to vLLM's NIXL connectors. The top row on a method is its outermost rule.

One hand-off passes the rows in this order:

1. Prefill scheduler, `request_finished`: the hand-off gains a lease, and the fingerprint of its prompt.
2. Decode scheduler, `gate_rows`: `NixlGate` checks the hand-off before any block is allocated.
3. Decode scheduler, `build_connector_meta`: the lease goes to the workers with the load.
4. Decode worker, `start_load_kv` and `_read_blocks_for_req`: its time starts, and its reads are posted.
5. NIXL's agent, `check_xfer_state`: a landed read stays in progress, and the rank asks about its lease.
6. Prefill scheduler, `_nixl_handshake_listener`: it answers whether the lease is held.
7. Decode worker, `get_finished`: the load ends. If it has failed, `load_failures.rows` tell the scheduler.

`_pushing` has the rows of `NixlPushConnector`, whose prefill server writes the KV.
"""

from collections.abc import Iterator
from dataclasses import replace
from types import MethodType

from kv_patches.connectors.nixl import (
    blocks,
    expiry,
    failures,
    layouts,
    lease_field,
    leases,
    parameters,
    peers,
    push_blocks,
    push_loads,
    reads,
    releases,
    side_channel,
)
from kv_patches.connectors.nixl.agent_locks import AgentLocks
from kv_patches.connectors.nixl.failures import FailingLoads
from kv_patches.connectors.nixl.layouts import PeerLayouts
from kv_patches.connectors.nixl.leases import GrantedLeases
from kv_patches.connectors.nixl.mamba import StateSlots, state_slots
from kv_patches.connectors.nixl.peers import PrefillPeers
from kv_patches.connectors.nixl.protocols import NixlWorker
from kv_patches.connectors.nixl.push_legs import PushedLegs, Writes
from kv_patches.connectors.nixl.push_loads import AwaitedWrites
from kv_patches.connectors.nixl.push_parameters import PushGate
from kv_patches.connectors.nixl.reads import Reads
from kv_patches.connectors.nixl.releases import Home
from kv_patches.connectors.nixl.time_limit import LoadDeadlines
from kv_patches.engine.children import CHILDREN_SEAMS
from kv_patches.engine.protocols import Scheduler
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Inner, Patch, Row, Target, members
from kv_patches.runtime.wrapping import add_rule
from kv_patches.transfer import abandoned_loads, load_failures, mamba_prompts, targets
from kv_patches.transfer.checksum.adapter import checksum_rows
from kv_patches.transfer.handoff.adapter import gate_rows

PARAMETERS, FAILURES, BLOCKS = parameters.PATCH, failures.PATCH, blocks.PATCH
LEASES, PEERS = leases.PATCH, peers.PATCH
_BUILD, _START = "build_connector_meta(scheduler_output)", "start_load_kv(metadata)"
_RESULTS, _POP = "get_transfer_results() | get_finished()", "_pop_done_transfers(transfers)"
_FINISH = "request_finished(request, block_ids)"
_HANDSHAKE = "_nixl_handshake(host, port, remote_tp_size, expected_engine_id)"
_LISTEN, _ADD = "_nixl_handshake_listener(encoded_data, ...)", "add_remote_agent(nixl_agent_meta)"


def _in_scheduler(home: Home) -> Target:
    """The scheduler half, for rules that get the scheduler too."""

    def find(scheduler: Scheduler) -> list[object]:
        connectors = targets.instances_in(scheduler.connector, home.connector)
        return [vars(each)["connector_scheduler"] for each in connectors]

    return replace(home.scheduler, inside=(SCHEDULER, find))


def _pulling(home: Home) -> Iterator[Row]:
    connector, half, leasing, worker = home.connector, home.scheduler, _in_scheduler(home), home.worker
    yield from checksum_rows(connector)
    yield from abandoned_loads.rows(connector, LEASES)
    yield from gate_rows(connector, parameters.NixlGate, PARAMETERS)
    yield connector.built(reads.poll_between_layers, LEASES, uses=("connector_worker", "save_kv_layer(...)"))

    register, mamba = "set_xfer_handshake_metadata(metadata)", releases.PAIRS_SCRATCH_SLOTS
    yield leasing.each(register, GrantedLeases.note_agents, LEASES, rule=GrantedLeases)
    yield half.each(register, layouts.note_own, PARAMETERS)
    yield leasing.each(_LISTEN, GrantedLeases.listen, LEASES, rule=GrantedLeases)
    yield leasing.each("request_finished(request, ...)", GrantedLeases.grant, LEASES, rule=GrantedLeases)
    yield half.each("request_finished(...)", StateSlots.tell, BLOCKS, rule=state_slots, when=mamba)
    yield half.each(_BUILD, StateSlots.pair, BLOCKS, rule=state_slots, when=mamba)
    yield half.each(_BUILD, blocks.count_tokens, BLOCKS)
    yield half.each(_BUILD, lease_field.add_to_step, LEASES)

    # The lock is outermost, since the rules below call NIXL too.
    for seam in (_START, _RESULTS, "shutdown()"):
        yield worker.each(seam, AgentLocks.call, LEASES, rule=AgentLocks)
    for seam in ("unregister_kv_caches(...)", "restore_kv_caches(...)"):
        yield worker.each(seam, AgentLocks.call, LEASES, rule=AgentLocks, when=releases.SLEEPS)
    yield worker.each(_START, LoadDeadlines.start, PEERS, rule=LoadDeadlines)
    yield worker.each(_START, PrefillPeers.start, PEERS, rule=PrefillPeers)
    yield worker.each(_START, lease_field.take_from_step, LEASES)

    # An error in any rule below `LoadDeadlines` fails only the load. `PrefillPeers` may put a load off for a
    # new handshake, so the rules that use what a handshake shows come after it.
    post = "_read_blocks_for_req(req_id, meta)"
    yield worker.each(post, LoadDeadlines.post, PEERS, rule=LoadDeadlines)
    yield worker.each(post, PrefillPeers.post, PEERS, rule=PrefillPeers)
    yield worker.each(post, PeerLayouts.post, PARAMETERS, BLOCKS, rule=PeerLayouts)
    yield worker.each(post, blocks.pair, BLOCKS)
    yield worker.each(post, Reads.post, LEASES, rule=Reads)

    yield worker.each(_HANDSHAKE, PrefillPeers.shake_hands, PEERS, rule=PrefillPeers)
    yield worker.each(_ADD, PeerLayouts.note, PARAMETERS, BLOCKS, rule=PeerLayouts)
    yield worker.each(_ADD, PrefillPeers.add_agent, PEERS, rule=PrefillPeers)
    evicts = releases.EVICTS_BUSY_ENGINES
    yield worker.each("_evict_stale_engines()", peers.keep_loading_engines, PEERS, when=evicts)
    yield worker.each("_send_heartbeats(metadata)", peers.keep_renewed_engines, PEERS, when=evicts)
    yield worker.each("checkpoint_restore(...)", peers.end_handshakes_first, PEERS, when=releases.RESTORES)

    yield worker.each(_POP, Reads.pop_done, LEASES, rule=Reads)
    lapsed, rearrange = "_get_lease_lapsed_recvs(done_recving)", "post_process_device_kv_on_receive(...)"
    yield worker.each(lapsed, reads.prefer_answers_to_clocks, LEASES, when=releases.COMPARES_CLOCKS)
    join = "post_process_device_kv_on_receive(block_size_ratio, block_ids_list, ...)"
    yield worker.each(join, blocks.join_only_heads_first, BLOCKS, when=releases.JOINS_ANY_ORDER)
    yield worker.each(rearrange, blocks.rearrange_tokens_first, BLOCKS, when=releases.REARRANGES_WRONGLY)
    yield worker.each("shutdown()", Reads.shut_down, LEASES, rule=Reads)


def _pushing(home: Home) -> Iterator[Row]:
    connector, half, legs, worker = home.connector, home.scheduler, _in_scheduler(home), home.worker
    # A registration that the check refuses has to be withdrawn, so these two patches share their rules.
    both, unpaired = (PARAMETERS, PEERS), releases.PUSHES_FROM_THE_START
    yield from abandoned_loads.rows(connector, *both)
    yield from gate_rows(connector, PushGate, PARAMETERS)
    yield from load_failures.rows(connector, *both)

    yield half.each("update_state_after_alloc(request, blocks, ...)", push_blocks.pad, BLOCKS, when=unpaired)
    yield half.each(_FINISH, push_blocks.hand_off_the_prompt, BLOCKS, PARAMETERS)
    yield half.each(_BUILD, push_loads.name_registrations, *both)
    yield worker.each(_START, AwaitedWrites.start, *both, rule=AwaitedWrites)
    yield worker.each(_HANDSHAKE, AwaitedWrites.note_address, *both, rule=AwaitedWrites)
    yield worker.each("_do_send_reg_notif(req_id, reg_data)", AwaitedWrites.send, *both, rule=AwaitedWrites)

    yield legs.each("on_new_request(request)", PushedLegs.note, *both, rule=PushedLegs)
    yield legs.each(_LISTEN, PushedLegs.listen, *both, rule=PushedLegs)
    yield home.listener.wrap("zmq_ctx", side_channel.open_socket, *both)
    yield legs.each(_BUILD, PushedLegs.tell_workers, *both, rule=PushedLegs)
    for seam, rule in (
        (_START, Writes.start),
        ("_handle_finished_blocks(...) | _pop_matching_registration(...)", Writes.drop_withdrawn),
        ("_do_start_push_kv(request_id, local_block_ids, registration_data)", Writes.write),
        (_RESULTS, Writes.finish),
        (_POP, Writes.pop_done),
        ("_handle_heartbeat(payload)", Writes.renew),
    ):
        yield worker.each(seam, rule, *both, rule=Writes)
    post = "_xfer_blocks_for_req(req_id, meta)"
    yield worker.each(post, push_blocks.pair, BLOCKS, when=unpaired)
    yield worker.each(post, Reads.post, LEASES, *both, rule=Reads)
    yield from _on_the_agent(worker, *both)
    for target, names in releases.PUSH_SEAMS.items():
        yield target.used(*both, BLOCKS, uses=names)


def _either(home: Home) -> Iterator[Row]:
    """These rows are below those of either connector."""
    half, worker, one_clock = home.scheduler, home.worker, releases.TRUSTS_THE_SCHEDULERS_CLOCK
    cut = "_has_mamba", releases.CUT, BLOCKS
    yield mamba_prompts.row(home.connector, half, *cut, when=releases.CUTS_LATE, even_if_it_loads=True)
    yield from load_failures.rows(home.connector, FAILURES, LEASES)

    yield home.listener.wrap("zmq_ctx", side_channel.open_socket, LEASES)
    yield half.each("on_new_request(request)", expiry.renew_soon, LEASES, when=releases.RENEWS_LATE)
    drafts = releases.HANDS_OFF_LOOKAHEAD
    yield half.each(_FINISH, blocks.hand_off_no_lookahead, BLOCKS, only_if=blocks.has_drafts, when=drafts)
    yield half.each(_BUILD, expiry.tell_the_time, LEASES, when=one_clock)

    # The leases are sorted after their ends have been moved to this host's clock.
    yield worker.each(_START, expiry.end_in_any_order, LEASES, when=releases.ENDS_LEASES_IN_ORDER)
    yield worker.each(_START, expiry.use_own_clock, LEASES, when=one_clock)
    pcp, silences = ("pcp_rank", "pcp_dcp_sharded"), releases.SILENCES_PCP_RANKS
    rank, is_replicated = expiry.ReplicatedRank, expiry.is_replicated
    yield worker.each(_START, rank.note, LEASES, rule=rank, only_if=is_replicated, uses=pcp, when=silences)
    yield home.connector.each(
        "get_transfer_results(...)",
        expiry.report_at_once,
        LEASES,
        only_if=lambda connector: is_replicated(connector.connector_worker),
        when=silences,
    )
    rocm, hurries = blocks.reads_states_on_rocm, releases.DOES_NOT_WAIT_FOR_STATES
    yield worker.each("get_finished()", blocks.wait_for_states, BLOCKS, only_if=rocm, when=hurries)
    # These are innermost, since they put right what the worker itself does.
    for seam, rule in (
        (_START, FailingLoads.keep_no_empty_loads),
        ("_handle_failed_transfer(req_id, handle)", FailingLoads.on_failure),
        (_POP, FailingLoads.hold_back),
        ("get_finished()", FailingLoads.finish),
    ):
        yield worker.each(seam, rule, FAILURES, rule=FailingLoads)
    yield from _on_the_agent(worker, LEASES)


def _on_the_agent(worker: Target, *patches: Patch) -> Iterator[Row]:
    yield worker.each(_ADD, AgentLocks.add, *patches, rule=AgentLocks)
    yield worker.each("checkpoint_restore(...)", _wrap_the_new_agent, *patches, when=releases.RESTORES)
    agent = Target("nixl._api:nixl_agent", inside=(worker, releases.agents_of), is_foreign=True)
    for name, rule in _ON_THE_AGENT.items():
        yield agent.each(name, rule, *patches, rule=reads.through)
    misnames = releases.RELEASES_BY_ITS_OWN_ID
    yield agent.each("send_notif", Reads.name_the_hand_off, *patches, rule=reads.through, when=misnames)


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
    yield worker.used(PARAMETERS, uses=("backend_name", "block_size", "use_mla", "world_size", "_has_mamba"))
    caches = ("device_kv_caches", "host_xfer_buffers", "use_host_buffer")
    yield worker.used(PARAMETERS, BLOCKS, uses=("enable_permute_local_kv", *caches))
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
    handshake = (
        "NixlHandshakePayload.agent_metadata_bytes",
        *members("NixlAgentMetadata", "agent_metadata", "block_size", "kv_cache_layout"),
    )
    load = ("NixlConnectorMetadata.reqs_to_recv", "ReqMeta.local_block_ids", "ReqMeta.remote")
    yield metadata.used(PARAMETERS, LEASES, uses=(*load, *remote, *handshake))
    for seam, when in releases.probed(home):
        yield metadata.used(PARAMETERS, BLOCKS, PEERS, uses=[seam], when=when)


ROWS = (
    *(row for home in releases.PULLING for rows in (_pulling, _either, _used) for row in rows(home)),
    *(row for rows in (_pushing, _either) for row in rows(releases.PUSHING)),
)
