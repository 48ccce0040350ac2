"""The lines of a transfer that failed because of a peer or the network. No patch removes those causes."""

from kv_patches.cli.logs.diagnosis import Depth, Outage
from kv_patches.runtime import ASCEND, Message

AFTERMATH = frozenset(
    (
        "NIXL transfer failure",
        "pulling kv_caches for ... failed",
        "MooncakeXferMetadata transfer failed for",
        "Failed to find remote engine_id",
        "Failed to connect to bootstrap server",
        "Sending to ... failed (ret=",
        "Error registering ... with bootstrap server",
        "Failed to get ... Mooncake keys",
        "Failed to get Mooncake ...batch",
        "Error in KVCacheStoreRecvingThread",
        "KV offload sync load job ... failed",
        "for Loaded request",
        "Failed to transfer KV cache for request",
        "Got FAILED_SENDING_MSG",
        "Mooncake transfer failed for send requests",
        "KV load failed for hybrid request",
        "Failed to get key",
        "Error in KVCacheTransferThread",
    )
)
"""The messages of patches that say only that a transfer failed. The patch mends what the engine does next."""

_ANY = (
    Outage(
        "Requests have failed, since their KV did not arrive",
        cause="The connector has reported that their loads failed, and kv_load_failure_policy is `fail`",
        advice="The connector's lines before this one say why. With `recompute`, such requests are served",
        messages=("request(s) due to KV load failure",),
        depth=Depth.AFTERMATH,
    ),
)

_NIXL = (
    Outage(
        "A NIXL transfer or handshake has failed",
        cause="This line does not say why. The last line of its traceback does, or NIXL's own line before it",
        advice="Check that the peer is alive and reachable, and read its log for the same time",
        messages=("NIXL transfer failure", "Handshake failed for request"),
        connector="NixlConnector",
        depth=Depth.FAILURE,
    ),
    Outage(
        "NIXL has lost its connection to a peer",
        cause="The peer has died or restarted, or the path to it has broken",
        advice="Look for a crash, an eviction or an OOM kill of the peer at that time. If it has lived, "
        "check the network between the two",
        messages=(
            "NIXL_ERR_REMOTE_DISCONNECT",
            "UCX error handling callback was invoked with status",
            "UCX error: Endpoint timeout",
            "UCX error: Connection reset by remote peer",
        ),
        depth=Depth.CODE,
    ),
    Outage(
        "A prefill server's NIXL side channel does not answer the handshake",
        cause="That server is down or frozen, or its side channel cannot be reached from here",
        advice="On the prefill server, set VLLM_NIXL_SIDE_CHANNEL_HOST to an address that decode servers "
        "reach, since the default is localhost. Open VLLM_NIXL_SIDE_CHANNEL_PORT, and one "
        "more for each DP rank",
        messages=(Message("zmq.error.Again", is_common=True),),
        connector="NixlConnector",
        depth=Depth.CODE,
    ),
    Outage(
        "UCX cannot connect to a peer, or has lost its TCP connection",
        cause="The peer is gone, or UCX has chosen an interface or an address that does not reach it",
        advice="Check that the peer is alive. Set UCX_NET_DEVICES on both servers to interfaces that reach "
        "each other, and let UCX's ports through any firewall",
        messages=(
            "connect(fd=...dest_addr=...) failed: Connection",
            "connect(fd=...) failed: No route to host",
            "tcp_ep ...(state=CONNECTED): ...failed",
        ),
    ),
    Outage(
        "UCX cannot reach a peer over RDMA",
        cause="The chosen NIC or GID has no route to the peer's, or the fabric drops its packets",
        advice="Test those two NICs with ib_write_bw. Set UCX_NET_DEVICES to NICs that reach each other, and "
        "on RoCE check UCX_IB_GID_INDEX",
        messages=("ibv_create_ah(dlid=...failed", "Transport retry count exceeded on"),
    ),
)

_MOONCAKE = (
    Outage(
        "A decode server cannot reach a prefill server's Mooncake bootstrap server",
        cause="That server is down, or the router names a wrong address for it",
        advice="Compare the address with the prefill server's host and VLLM_MOONCAKE_BOOTSTRAP_PORT",
        messages=("Failed to connect to bootstrap server",),
        connector="MooncakeConnector",
    ),
    Outage(
        "Mooncake cannot reach a peer's transfer engine",
        cause="The peer has died or restarted, or has announced an address or port that is closed from here",
        advice="Check that the peer is alive, that VLLM_HOST_IP there is an address that this server "
        "reaches, and that no firewall blocks the ports that Mooncake picks at start-up",
        messages=(
            "SocketHandShakePlugin: connect()",
            "Failed to open segment",
            "Failed to retrieve segment descriptor",
            "TcpTransport::startTransfer encountered an ASIO exception",
        ),
        depth=Depth.CODE,
    ),
    Outage(
        "Mooncake's RDMA packets do not reach a peer",
        cause="The peer is gone, the two NICs have no path between them, or the fabric drops packets",
        advice="Test those two NICs with ib_write_bw. Name only NICs that reach each other as Mooncake's "
        "devices, and on RoCE check MC_GID_INDEX and flow control",
        messages=("transport retry counter exceeded", "Cannot make connection for endpoint"),
        depth=Depth.CODE,
    ),
    Outage(
        "A Mooncake transfer has run out of time",
        cause="The peer is frozen or gone, or the path to it is broken or too slow for the load",
        advice="Read the peer's log for the same time, and test the path. The limit is MC_TRANSFER_TIMEOUT, "
        "and on Ascend it is ASCEND_TRANSFER_TIMEOUT",
        messages=("Sync batch data transfer timeout after", "Failed to complete transfers after"),
        depth=Depth.CODE,
    ),
    Outage(
        "A server cannot reach the Mooncake store's master",
        cause="mooncake_master is down or has restarted, or master_server_address is wrong",
        advice="Check that it runs, and that this host reaches its port",
        messages=(
            "Failed to ping master",
            "master_client.cpp...RPC call failed",
            "master_client.cpp...Client not available",
        ),
    ),
    Outage(
        "The Mooncake store no longer has KV that a lookup had found",
        cause="Code -704 means that the key is missing: it was evicted since, or its node has gone",
        advice="Give the store more memory or a longer lease, and set kv_load_failure_policy to `recompute`",
        messages=("error_codes=[-704",),
    ),
    Outage(
        "A Mooncake transfer has failed",
        cause="The code does not say why. Mooncake's own lines before this one do",
        advice="Check that the peer is alive and reachable, and read its log for the same time",
        messages=("Mooncake transfer engine returned", "Exception: Transfer Return Error"),
        depth=Depth.FAILURE,
        is_fallback=True,
    ),
    Outage(
        "A transfer to or from the Mooncake store has failed",
        cause="The client cannot reach the node that has the segment, or that node has gone",
        advice="Read the transport's lines before this one, and check the store's nodes and their network",
        messages=(
            "TRANSFER_FAIL",
            "Failed to put key",
            "Failed to get ... keys out of",
            "Failed to load blocks",
        ),
        depth=Depth.FAILURE,
    ),
)

_ASCEND = (
    Outage(
        "Mooncake has failed to move a request's KV between NPUs",
        cause="The code does not say why. Most often the NPUs cannot reach each other, or the peer has gone",
        advice="Read Mooncake's own lines before this one, which start with E and a date. Check the NPUs' "
        "links with hccn_tool, that /etc/hccn.conf is in the container, and that the peer is alive",
        messages=(
            "Mooncake transfer failed, ret:",
            "Mooncake transfer failed for request",
            "Mooncake transfer failed to create link",
            "Mooncake KV transfer failed for remote",
            "Mooncake transfer task failed for request",
            "Mooncake D receive failed after worker aggregation",
        ),
        engine=ASCEND,
        depth=Depth.FAILURE,
    ),
    Outage(
        "Mooncake cannot connect two NPUs, or their link has failed",
        cause="The NPUs' own network does not connect them, the peer has gone, or CANN or the driver does "
        "not fit this Mooncake",
        advice="On both hosts, check links, addresses and the TLS switch with hccn_tool, and mount "
        "/etc/hccn.conf. Use the CANN that this vllm-ascend names. CANN's plog has the reason for the "
        "status. After a timeout under load, raise ASCEND_CONNECT_TIMEOUT or ASCEND_TRANSFER_TIMEOUT",
        messages=(
            "Failed to connect to target: ...status",
            "Failed to connect to segment",
            "Connect timeout to: ",
            "Transfer slice failed with status",
            "Transfer timeout to: ",
            "Failed to invoke HcclBatch",
        ),
    ),
    Outage(
        "A server of vllm-ascend gets no answer on a peer's handshake port",
        cause="The peer is down or frozen, or its ports from kv_port up cannot be reached from here",
        advice="Check that the peer is alive, and that kv_port and one more port for each of its ranks are "
        "open. Compare `prefill` and `decode` in kv_connector_extra_config with the servers' real sizes",
        messages=(
            "Failed to receive data...after ... retries",
            "Receive failed after all retries",
            "Failed to receive ACK",
            "Query to port and kv base addr for request",
            "Failed to send done sending signal",
        ),
        engine=ASCEND,
    ),
    Outage(
        "A layerwise decode server cannot reach the proxy",
        cause="The proxy is down, or has given a metaserver address that cannot be reached from here",
        advice="Start the proxy with a --host that decode servers reach, and not 0.0.0.0 or localhost",
        messages=("Failed to connect to metaserver",),
        connector="MooncakeLayerwiseConnector",
        engine=ASCEND,
    ),
)

OUTAGES = (*_ANY, *_NIXL, *_MOONCAKE, *_ASCEND)
