"""The receiving thread up to vllm-ascend 0.20: one cache group, flat lists of blocks, one task at a time.

Its layers' tensors all have one row for each block, the indexer's too, which DCP shards like attention.
Its requests name neither their prefix hit nor the prefill side's block size. It logs a failed read and
reports the load as finished, and after one unanswered message it can wait for ever for the next answer.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

from kv_patches.connectors.ascend_mooncake.protocols import BlockIds, QueuedTask, ReceivingThread, ReqMeta
from kv_patches.connectors.ascend_mooncake.tasks import RowCopy, TaskContents, TaskMaker, ThreadNotes
from kv_patches.dcp import planner
from kv_patches.dcp.layout import Group, Kind, Pair, Unservable
from kv_patches.dcp.routes import Part
from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer import load_failures

_HIT = "num_computed_tokens"
"""Where later releases keep the prefix hit, in the parameters and in `ReqMeta`."""
_ADDRESS = ("remote_request_id", "remote_engine_id", "remote_host", "remote_handshake_port")
_SAME_ARGUMENTS = ("request_id", *_ADDRESS, "remote_port_send_num", "all_task_done")


class _FlatRows(list[int]):
    """A task's destination rows."""

    new_blocks: BlockIds


class FlatTasks(TaskMaker):
    def read_caches(self) -> None:
        worker = state_of(self._worker.kv_recv_thread, ThreadNotes).worker = self._worker
        # A draft model's layers come last. Their KV does not decide an answer, so stock may serve them.
        layers = list(worker.kv_caches.items())[
            : worker.vllm_config.model_config.hf_text_config.num_hidden_layers
        ]
        for name, index, tensor in ((name, *each) for name, tensors in layers for each in enumerate(tensors)):
            copied = worker.block_len[index % len(worker.block_len)]
            row = tensor.stride(0) * tensor.element_size()
            if tensor.shape[1] != worker.block_size or row != copied:
                raise Unservable(
                    f"kv-patches: this vllm-ascend's MooncakeConnectorV1 cannot transfer this model's cache. "
                    f"It copies {copied} bytes for a block of {worker.block_size} tokens, and tensor {index} "
                    f"of {name} has the shape {(*tensor.shape,)} and rows of {row} bytes. "
                    "Mamba state, kernel blocks and the sparse C8 cache need vllm-ascend 0.23."
                )
        is_latent = worker.vllm_config.model_config.is_deepseek_mla or worker.use_sparse
        heads = 1 if is_latent else worker.num_key_value_heads
        self.groups = (Group(Kind.ATTENTION, heads, worker.block_size),)

    def read_request(self, meta: ReqMeta) -> ReqMeta:
        size, ids = self._worker.block_size, meta.remote_block_ids
        hit = vars(meta).get(_HIT)
        if hit is None:  # The scheduler lacks the package. The load ends where the prompt does.
            blocks = meta.num_prompt_blocks if type(meta.num_prompt_blocks) is int else 0
            hit = max(0, blocks - -(-meta.num_external_tokens // size)) * size
        later_fields = {
            "local_block_ids": (meta.local_block_ids,),
            "local_full_block_ids": (),
            "remote_block_ids": (ids,) if isinstance(ids, list | tuple) else ids,
            "remote_block_size": None,
            _HIT: hit,
        }
        return cast(ReqMeta, SimpleNamespace(**vars(meta) | later_fields))

    def check_request(self, meta: ReqMeta) -> None:
        size, blocks = self._worker.block_size, meta.num_prompt_blocks
        tokens = meta.num_computed_tokens + meta.num_external_tokens
        if type(blocks) is int and blocks > -(-tokens // size):
            raise Unservable(
                f"the prefill side has {blocks} blocks for {tokens} tokens, and this vllm-ascend needs "
                f"the same prompt and block size ({size}) on both sides"
            )

    def _make_contents(self, pair: Pair, stage: int, parts: tuple[Part, ...]) -> TaskContents:
        """Tasks run in order, and the thread puts heads in order after the last slice of the last stage."""
        copies = [RowCopy(0, (0, part.shard), 0, planner.lanes(pair, self._rank, part)) for part in parts]
        pulls = [(stage * part.head_parts + part.head_offset, part.head_parts) for part in parts]
        return TaskContents(copies, pulls)

    def queue(self, task: dict[str, Any]) -> None:
        [(offset, count)] = task["group_pulls"] or [(0, 1)]
        destination = task["local_block_ids"]
        rows = _FlatRows(destination[0])
        rows.new_blocks = destination.new_blocks
        self._worker.kv_recv_thread.add_request(
            **{name: task.get(name) for name in _SAME_ARGUMENTS},
            local_block_ids=rows,
            remote_block_ids=task["remote_block_ids"][0],
            offset=offset,
            tp_num_need_pulls=count,
        )


def report_failure(read: Inner[None], thread: ReceivingThread, req_meta: QueuedTask) -> None:
    rows = req_meta["local_block_ids"]
    blocks = rows.new_blocks if isinstance(rows, _FlatRows) else (rows,)
    try:
        read(req_meta)
    except Exception:
        if worker := state_of(thread, ThreadNotes).worker:
            load_failures.report(worker, req_meta["request_id"], blocks)
        raise
    if req_meta["all_task_done"] and not rows and blocks:
        # Some release candidates report a load only if its last task has blocks.
        req_meta["local_block_ids"] = blocks[0]


def note_hit(
    match: Inner[object],
    scheduler: object,
    request: Request,
    num_computed_tokens: int,
) -> object:
    offer = match(request, num_computed_tokens)
    if request.kv_transfer_params and request.kv_transfer_params.get("do_remote_prefill"):
        request.kv_transfer_params[_HIT] = num_computed_tokens
    return offer


def send_hit(
    add: Inner[None],
    metadata: Any,
    request_id: str,
    local_block_ids: Sequence[int],
    num_external_tokens: int,
    kv_transfer_params: dict[str, Any],
) -> None:
    add(request_id, local_block_ids, num_external_tokens, kv_transfer_params)
    if num_external_tokens > 0:
        vars(metadata.requests[request_id])[_HIT] = kv_transfer_params.get(_HIT)


def poll_it_alone(get_socket: Inner[object], thread: ReceivingThread) -> object:
    """The thread takes any event on its poller for an answer, and never takes a closed socket off it."""
    import zmq

    socket = get_socket()
    thread.remote_poller = zmq.Poller()
    thread.remote_poller.register(socket, zmq.POLLIN)
    return socket
