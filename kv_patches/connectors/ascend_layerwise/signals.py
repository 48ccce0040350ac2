"""The messages from a prefill server to a decode rank.

A signal says that a prefill rank will write no more for a request. It is `(DONE or FAILED, request id, how
many ranks send one, the sender's address)`. vllm-ascend 0.18 knows only `DONE`.

A notice is ours, and is `(HANDSHAKE, its kind, request ids)`. A stock rank takes it for a handshake.
"""

from kv_patches.engine import added_fields
from kv_patches.runtime import logger

DONE, FAILED = b"done_sending_msg", b"failed_sending_msg"
HAS_STOPPED = " has stopped"
"""It ends the sender's address in a failed signal, if no write of that sender can land any more."""
HEARTBEAT = "kv-patches: the prefill server has these requests"
ANSWER_S = 3
_MARK = " from "


def name_of(load: object) -> str:
    """The name of this attempt at a load, as `decode_legs` says. A stock scheduler gives none."""
    return getattr(load, added_fields.LOAD_NAME, "")


def with_name(sender: str, load: object) -> str:
    """A signal has the name in its sender's address, which a stock decode rank only compares with others."""
    return f"{name}{_MARK}{sender}" if (name := name_of(load)) else sender


def name_in(sender: str) -> str:
    return sender.rpartition(_MARK)[0]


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
            socket.send(
                msgspec.msgpack.encode((FAILED, shared_id(request_id), senders, sender + HAS_STOPPED))
            )
            if not socket.poll(ANSWER_S * 1000):
                raise TimeoutError(f"no answer in {ANSWER_S} s")
    except (zmq.ZMQError, TimeoutError) as error:
        logger.warning(
            "kv-patches: could not tell %r, port %d, that request %r has failed: %s",
            *(host, port, request_id, error),
        )
        return False
    return True
