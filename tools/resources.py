"""What a server's patches start and open, and what others can make them do, for docs/inside-a-server.md.

A test compares `RESOURCES` with the source, so a new thread, socket or file needs an entry here.
"""

from typing import NamedTuple


class Resource(NamedTuple):
    kind: str
    """One of "thread", "process", "socket" and "file"."""
    module: str
    patches: tuple[str, ...]
    """Empty if the package has it whichever patches are on."""
    what: str
    control: str
    """What a client or a peer decides about it."""
    places: int = 1
    """The number of calls in the module that start or open it."""


_NOTHING = "Nothing."
_LEASES, _MOONCAKE = ("worker.nixl-leases",), ("worker.mooncake-failures",)
_LAYERWISE = ("worker.ascend-layerwise-failures",)

RESOURCES = (
    Resource(
        "thread",
        "connectors.nixl.reads",
        _LEASES,
        "One timer on each decode rank, every 0.25 s. It polls the reads while the engine does not.",
        "A hand-off with a lease starts it. It ends 20 s after the last question about a lease.",
    ),
    Resource(
        "thread",
        "connectors.nixl.peers",
        ("worker.nixl-peers",),
        "Up to 32 handshake threads on each rank, in place of vLLM's one.",
        "Each prefill server that hand-offs name takes one while its handshake lasts.",
    ),
    Resource(
        "thread",
        "connectors.nixl.push_loads",
        ("worker.nixl-peers", "worker.nixl-parameters"),
        "Up to 4 threads on each decode rank of the push connector, which see whether a port is closed.",
        "A silent prefill server takes one for up to a second at a time, while a load from it is withdrawn.",
    ),
    Resource(
        "thread",
        "connectors.mooncake.late_writes",
        _MOONCAKE,
        "A thread of asyncio's default pool, which opens a transfer engine and closes the old one.",
        "A prefill worker that leaves a failed write in doubt for 3 s. A rank does this at most every 15 s.",
    ),
    Resource(
        "thread",
        "connectors.mooncake.startup",
        ("worker.mooncake-startup",),
        "One thread at start-up, which waits for the bootstrap server to listen.",
        _NOTHING,
    ),
    Resource(
        "thread",
        "connectors.ascend_layerwise.heartbeats",
        _LAYERWISE,
        "One thread beside each prefill scheduler, which sends the heartbeats.",
        "A prefill leg names their interval. The thread wakes every 0.2 s, and sends no more often.",
    ),
    Resource(
        "thread",
        "connectors.ascend_mooncake.done_signals",
        ("dcp.block-mapping", "dcp.tp-mapping"),
        "One thread for each of the connector's done-signal sockets that is dropped, which ends its context.",
        "A prefill rank that takes no signal keeps the thread for up to 60 s.",
    ),
    Resource(
        "thread",
        "transfer.stores.late_gets",
        ("worker.store-failures", "worker.ascend-store-failures"),
        "One thread for each load whose get has timed out. It repeats the get every 5 s.",
        "A store that goes on failing those keys in transfer keeps the thread, and the load's blocks.",
    ),
    Resource(
        "thread",
        "omni.connectors.connections",
        ("omni.blocked-receiver",),
        "One thread for each silent sender, which waits up to 30 s for its answer. There are at most 64.",
        "A sender that lets a query time out.",
    ),
    Resource(
        "thread",
        "omni.connectors.failed_pulls",
        ("omni.late-write",),
        "One thread for each failed pull, which frees its buffer when no write can land.",
        "A sender that fails a pull or does not answer it. Each thread holds a buffer of the pool.",
    ),
    Resource(
        "thread",
        "omni.connectors.segments",
        ("omni.shm-cleanup",),
        "One thread for each sending connector, which forgets the segments that have been read.",
        "It runs while a segment is unread.",
    ),
    Resource(
        "thread",
        "omni.standalone.fetcher",
        ("omni.standalone",),
        "One thread for each sender from which a payload is awaited.",
        "A client's handle names the sender, among the allowed hosts. The thread ends with its requests.",
    ),
    Resource(
        "thread",
        "omni.standalone.run",
        ("omni.standalone",),
        "A thread of asyncio's default pool, which encodes an answer's audio.",
        "Each request for audio uses one.",
    ),
    Resource(
        "socket",
        "connectors.nixl.side_channel",
        ("worker.nixl-leases", "worker.nixl-parameters"),
        "ZeroMQ connections to a prefill server's handshake port, to ask about a lease or its block size.",
        "A hand-off names the host and the port, as it does for vLLM's own handshake. A rank keeps at most 6 "
        "to each address, and closes them after 20 s without a question. A question about the block size "
        "has one of its own for up to 5 s.",
    ),
    Resource(
        "socket",
        "connectors.nixl.push_loads",
        ("worker.nixl-peers", "worker.nixl-parameters"),
        "A TCP connection to a prefill server's handshake port. It sends nothing, and is closed at once.",
        "It goes only to an address at which vLLM's own handshake has succeeded.",
    ),
    Resource(
        "socket",
        "connectors.mooncake.connections",
        _MOONCAKE,
        "Each pull's ZeroMQ socket, in place of vLLM's, and two in-process sockets that watch it. After a "
        "pull has succeeded, they serve further pulls for 1 s.",
        "A decode leg names the bootstrap server, and that names the worker, as on stock.",
        places=2,
    ),
    Resource(
        "socket",
        "connectors.mooncake.pull_socket",
        _MOONCAKE,
        "From vLLM 0.35, an unconnected socket for each pull, in place of vLLM's monitor.",
        _NOTHING,
    ),
    Resource(
        "socket",
        "connectors.mooncake.late_writes",
        _MOONCAKE,
        "A TCP connection that sends nothing, to learn whether a prefill worker's port refuses. A second "
        "Mooncake transfer engine, which listens as the first does, on new ports, and takes its place.",
        "The connection goes to a pull's own address, for at most 1 s. A failed write brings the new engine.",
        places=2,
    ),
    Resource(
        "socket",
        "connectors.ascend_mooncake.questions",
        ("worker.ascend-leases", *_LAYERWISE),
        "ZeroMQ connections to a peer's handshake port. One asks whether a request is held, or whether a "
        "layerwise load may be written. Each heartbeat, and each release by D2RH, has its own for up to 3 s.",
        "A hand-off or a prefill leg names the host and a run of up to 256 ports, as it does for the "
        "connector's own handshake. The messages hold only the ids of requests and of the asking rank.",
        places=2,
    ),
    Resource(
        "socket",
        "connectors.ascend_layerwise.signals",
        _LAYERWISE,
        "A ZeroMQ connection to a decode rank for each failed signal, kept for up to 3 s.",
        "A prefill leg names the host and the port.",
    ),
    Resource(
        "socket",
        "omni.connectors.connections",
        ("omni.blocked-receiver",),
        "ZeroMQ connections to senders, in place of vllm-omni's, each watched by an in-process socket while "
        "it connects. At most 64 are kept idle.",
        "A payload's metadata names the sender, as on stock.",
        places=2,
    ),
    *(
        Resource("socket", f"omni.connectors.{module}", ("omni.late-write",), what, control)
        for module, what, control in (
            (
                "late_write",
                "A receiver's Mooncake transfer engine, which can be replaced by one on new ports.",
                "A write that its sender leaves in doubt brings the new engine.",
            ),
            (
                "write_paths",
                "A second such engine, for the pulls of a connector that also sends.",
                "The same.",
            ),
        )
    ),
    Resource(
        "socket",
        "omni.standalone.senders",
        ("omni.standalone",),
        "DNS look-ups of the names in `--allowed-senders` and the deploy config.",
        "A handle with an unlisted address causes them. A name that a client chose is never looked up.",
    ),
    Resource(
        "file",
        "runtime.board",
        (),
        "One file in `/dev/shm`, or else `TMPDIR`, with a page of counters for each process. Its name is "
        "removed at once, and the server's other processes open it through `/proc`.",
        "Requests change the numbers. It holds nothing else of theirs.",
        places=3,
    ),
    Resource(
        "file", "runtime.source", (), "The engines' Python files, read for the start-up check.", _NOTHING
    ),
    Resource(
        "file", "runtime.reuse", (), "The package's own files, read for a digest at start-up.", _NOTHING
    ),
    Resource(
        "file",
        "omni.connectors.segments",
        ("omni.shm-cleanup", "omni.shm-read"),
        "vllm-omni's own segments and lock files in `/dev/shm`, which it locks and removes.",
        "Their names come from request ids, as on stock. A sender removes only a segment that it has made.",
        places=5,
    ),
    Resource(
        "file",
        "omni.connectors.shm_cleanup",
        ("omni.shm-cleanup",),
        "The same files. It makes a lock file again that a receiver has removed, and removes those of a "
        "failed put.",
        "The same.",
        places=3,
    ),
    Resource(
        "file",
        "omni.connectors.shm_read",
        ("omni.shm-read",),
        "The same files. It checks a segment's size, and removes its lock file after the read.",
        "A payload's metadata names the segment. A name with a `/` is refused.",
        places=2,
    ),
)

INFLUENCE = {
    "A client of a decode server": (
        "Its `kv_transfer_params` choose the prefill server that the ranks connect to, as on stock. The "
        "patches check the fields' types, and make further connections only to that server.",
        "It can have its request computed locally or failed, with a hand-off that does not fit.",
        "Whoever has a hand-off can load its KV or release it. A fingerprint and a lease guard against "
        "mistakes, and are no authentication: a hand-off without them is loaded as on stock.",
    ),
    "A client of a prefill server": (
        "It can have the server hold its request's blocks until the connector's timeout, as on stock.",
        "With vllm-ascend's layerwise connector it chooses where KV is written, as on stock, and so where "
        "heartbeats go.",
    ),
    "Whoever can reach a prefill server's handshake or pull port": (
        "With NIXL it can ask whether a lease is held. The answer is yes or no, and changes nothing.",
        "With NIXL's push connector it can ask whether a request is there and has a given prompt, and "
        "withdraw a registration whose random id it knows. A server keeps up to 65,536 withdrawals.",
        "With vLLM's Mooncake connector it can pull a request's KV by its transfer id, as on stock. Each "
        "pull waits in an asyncio task of its own until the timeout, and can be withdrawn.",
        "With vllm-ascend's it can ask whether a request is held, and have it kept 60 s at a time.",
    ),
    "A prefill server or a store": (
        "It decides what KV a load gets, as on stock.",
        "By failing a transfer or staying silent, it can fail a load and keep that load's blocks taken until "
        "no write can land.",
        "With the layerwise connector, its heartbeats keep a load waiting.",
    ),
    "A client of a standalone vllm-omni stage": (
        "It gets the route `POST /v1/stage/run`, which `--api-key` covers. Without `--standalone` the "
        "package adds no route.",
        "Its handle chooses the sender that the stage connects to, [among the allowed hosts]"
        "(omni-standalone.md#handles).",
    ),
}
"""For each party, what it can make the patches do."""

UPSTREAMS_FIELDS = {
    "requires_kv_delivery": ("scheduler.kv-delivery", "On a connector: vLLM's own property from 0.27."),
    "remote_pp_size": ("worker.mooncake-layouts", "In a Mooncake pull: the decode server's PP size."),
}
"""The names that the patches add under the name that a later release gives them."""

_CHECKS = ("worker.nixl-parameters", "worker.mooncake-parameters", "worker.ascend-parameters")
SHARED_MODULES = {
    "connectors.mooncake.messages": (),
    "connectors.mooncake.pull_socket": _MOONCAKE,
    "ranks.runners": (
        "worker.cpu-reports",
        "worker.pipeline-reports",
        "worker.ascend-reports",
        "worker.ray-reports",
    ),
    "scheduler.adapter": (
        *("worker.preemption-storm", "worker.deferred-free", "worker.producer-deferred-free"),
        *("worker.window-deferred-free", "worker.stand-in-media", "worker.ascend-decode-only"),
    ),
    "scheduler.general.stale_output": ("scheduler.stale-output",),
    "scheduler.waiting": (
        *("worker.failed-loads", "worker.load-deadlock", "scheduler.runner-state"),
        *("scheduler.streaming-input", "scheduler.queued-session"),
    ),
    **{f"transfer.handoff.{name}": _CHECKS for name in ("check", "fingerprint", "gate", "prompts")},
}
"""The patches behind a module's fields and temporary wrappers, where its rows and importers suggest more."""

COMPUTED_METHODS = {
    "connectors.mooncake.late_writes": "`TransferEngine` or `_load_transfer_engine`",
    "connectors.nixl.adapter": "those under `nixl_agent` below, for good, when a checkpoint is restored",
    "scheduler.block_ownership": "`request_finished` and `request_finished_all_groups`",
}
"""What a module wraps where its source has a variable for the method's name."""
