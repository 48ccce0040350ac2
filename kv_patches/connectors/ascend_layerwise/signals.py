"""The message with which a prefill rank tells a decode rank that it will write no more for a request.

It is `(DONE or FAILED, request id, how many ranks send one, the sender's address)`. vllm-ascend 0.18 knows
only `DONE`, and leaves `FAILED` unanswered.
"""

from kv_patches.runtime import logger

MODULE = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_layerwise_connector"
DONE, FAILED = b"done_sending_msg", b"failed_sending_msg"
ANSWER_S = 3

SEAMS = (
    f"{MODULE}:DONE_SENDING_MSG",
    f"{MODULE}:get_external_request_id(request_id)",
    "vllm.utils.network_utils:make_zmq_path(scheme, host, port)",
    "vllm.utils.network_utils:make_zmq_socket(ctx, path, socket_type, bind, identity, linger, ...)",
)


def shared_id(request_id: str) -> str:
    """The part of a request's id that is the same on both servers."""
    from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_layerwise_connector

    return str(mooncake_layerwise_connector.get_external_request_id(request_id))


def send_failure(host: str, port: int, request_id: str, senders: int, sender: str) -> bool:
    """Whether the rank has answered."""
    import msgspec
    import zmq
    from vllm.utils.network_utils import make_zmq_path, make_zmq_socket

    try:
        path = make_zmq_path("tcp", host, port)
        with make_zmq_socket(zmq.Context.instance(), path, zmq.REQ, bind=False, linger=0) as socket:
            socket.send(msgspec.msgpack.encode((FAILED, shared_id(request_id), senders, sender)))
            if not socket.poll(ANSWER_S * 1000):
                raise TimeoutError(f"no answer in {ANSWER_S} s")
    except (zmq.ZMQError, TimeoutError) as error:
        logger.warning(
            "kv-patches: could not tell %r, port %d, that request %r has failed: %s",
            *(host, port, request_id, error),
        )
        return False
    return True
