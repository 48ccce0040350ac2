"""The errors of a wrong set-up that people report, from NIXL, UCX, Mooncake and the engines.

A library's own line has no `connector`, since several connectors use each library.
"""

from kv_patches.cli.logs.diagnosis import Depth, SetUp
from kv_patches.runtime import ASCEND, Message

_CONFIG = (
    SetUp(
        "The engine does not accept --kv-transfer-config",
        cause="It lacks kv_role, or names a role or a connector that this build does not have",
        advice="Give kv_connector and kv_role as this release spells them. A connector from another package "
        "needs that package, and often kv_connector_module_path",
        messages=(
            "Unsupported connector type: ",
            "Unsupported kv_role: ",
            "Please specify kv_role when kv_connector is set",
            "Please specify kv_disagg_role when kv_connector",
        ),
    ),
    SetUp(
        "The connector does not take a model with several cache groups",
        cause="The hybrid KV cache manager is on, and this connector knows only one group",
        advice="Set --disable-hybrid-kv-cache-manager, or use a connector that supports it. A model with "
        "Mamba layers cannot do without it",
        messages=(
            "does not support HMA but HMA is enabled",
            "Hybrid KV cache manager is disabled but failed to convert",
        ),
    ),
    SetUp(
        "A port for KV transfer is taken",
        cause="Another server or DP rank on this host listens on it, or an earlier process has not ended",
        advice="Give each server of a host its own range: VLLM_NIXL_SIDE_CHANNEL_PORT for NIXL, and kv_port "
        "for vllm-ascend, which takes one port for each rank",
        messages=("Address already in use (addr='tcp://",),
    ),
    SetUp(
        "A server cannot listen on the address that it was given",
        cause="No interface of this host or pod has that address",
        advice="Set VLLM_NIXL_SIDE_CHANNEL_HOST or VLLM_HOST_IP on each node to that node's own address",
        messages=("Cannot assign requested address (addr='tcp://", "No such device (addr='tcp://"),
    ),
)

_NIXL = (
    SetUp(
        "NIXL cannot be imported",
        cause="The nixl package is missing, or its wheel is for another CUDA version",
        advice="Install the nixl that this vLLM names in requirements/kv_connectors.txt, with the wheel for "
        "your CUDA, such as nixl-cu13. `python -c 'import nixl._api'` shows the error",
        messages=(
            "RuntimeError: NIXL is not available",
            "No module named 'nixl",
            "Could not find CUDA-specific NIXL package",
            "No NIXL CUDA backend found",
            "torch reports CUDA ... but nixl...is not installed",
        ),
    ),
    SetUp(
        "NIXL cannot be imported, which matters only if a connector needs it",
        cause="The nixl package is missing, or its wheel is for another CUDA version",
        advice="Install the nixl that this vLLM names in requirements/kv_connectors.txt",
        messages=("NIXL is not available",),
        depth=Depth.CODE,
        is_hint=True,
    ),
    SetUp(
        "NIXL has no backend for the KV cache's memory",
        cause="The backend's plugin is missing or did not load, or does not take this type of memory",
        advice="Check `backends` in kv_connector_extra_config and NIXL_PLUGIN_DIR, and install a NIXL built "
        "for this device. With kv_buffer_device set to cpu, only host memory is registered",
        messages=(
            *(
                Message("NIXL_ERR_NOT_FOUND", within=step)
                for step in ("in register_memory", "in register_kv_caches", "in create_backend")
            ),
            "registerMem: no available backends for mem type",
            "createBackend: unsupported backend",
            "KeyError: 'UCX'",
            "KeyError: 'LIBFABRIC'",
        ),
        replaces="NIXL_ERR_NOT_FOUND",
    ),
    SetUp(
        "One of NIXL's plugins does not load, which matters only if it is the backend in use",
        cause="A library that the plugin needs is missing, as CUDA's are on a host without it",
        advice="Install the library that the line names, or a NIXL built for this platform",
        messages=("Failed to load plugin from ...libplugin_",),
        depth=None,
        is_hint=True,
    ),
    SetUp(
        "Every NIXL transfer counts as failed, though its KV has arrived",
        cause="vLLM asks NIXL for each transfer's telemetry, which is turned off",
        advice="Set NIXL_TELEMETRY_ENABLE=y on this server",
        messages=("cannot return values when telemetry is not enabled", "NIXL_ERR_NO_TELEMETRY"),
    ),
    SetUp(
        "NIXL cannot register the KV cache",
        cause="Most often UCX has no support for this GPU, the limit on locked memory is low, or GPUDirect "
        "RDMA is missing",
        advice="Read UCX's lines before this one, with UCX_LOG_LEVEL=info. Look for the GPU in `ucx_info "
        "-d`, keep cuda_copy in UCX_TLS, and lift `ulimit -l`",
        messages=("registration failed for the specified or all potential backends",),
        depth=Depth.CODE,
    ),
    SetUp(
        "NIXL's backend, which is UCX by default, has returned an error",
        cause="At start-up, it cannot open a device or register the KV cache. At a handshake or a transfer, "
        "it has no working path to the peer",
        advice="Read UCX's lines before this one, with UCX_LOG_LEVEL=info. Check UCX_TLS and UCX_NET_DEVICES "
        "on both servers, that UCX supports the GPU, and `ulimit -l`",
        messages=("NIXL_ERR_BACKEND",),
        depth=Depth.CODE,
    ),
    SetUp(
        "A decode server refuses a prefill server's handshake",
        cause="They differ in vLLM's version, the model, its dtype, the KV cache's dtype, the attention "
        "backend, or how the cache is laid out",
        advice="Start both from one image, with the same values for those. Turning enforce_handshake_compat "
        "off hides the difference, and can give wrong tokens",
        messages=(
            "NIXL compatibility hash mismatch",
            "Failed to decode NixlHandshakePayload",
            "Failed to decode NixlAgentMetadata",
        ),
    ),
    SetUp(
        "The two servers' KV caches have different shapes",
        cause="They differ in the model, its draft model, the cache's dtype, the block size or PP",
        advice="Give both servers the same values for those",
        messages=(
            "Number of KV layers must match between prefill and decode",
            "KV cache sizes must match between P and D",
            "remote P KV block_len ... must equal local",
        ),
    ),
    SetUp(
        "Servers with unequal TP have a cache layout that NIXL cannot split",
        cause="Each head's KV must be in one piece, in the same layout on both sides",
        advice="Set VLLM_KV_CACHE_LAYOUT=HND on both servers",
        messages=(
            "Heterogeneous TP expects same kv_cache_layout",
            "Heterogeneous TP head-dimension splitting requires contiguous heads",
        ),
    ),
    SetUp(
        "NIXL cannot transfer this layout of Mamba state",
        cause="It needs the convolution state with its dimension first",
        advice="Set VLLM_SSM_CONV_STATE_LAYOUT=DS on both servers",
        messages=("Mamba conv transfer requires DS conv state layout",),
    ),
    SetUp(
        "NIXL does not take this kv_buffer_device",
        cause="The connector has no way to register that memory on this platform",
        advice="Set kv_buffer_device to the platform's own device, or to cpu",
        messages=("kv_buffer is not supported",),
        connector="NixlConnector",
    ),
    SetUp(
        "A NIXL handshake has reached another engine than the hand-off names",
        cause="The prefill server announces localhost or a shared address, or has restarted "
        "since the hand-off",
        advice="Set VLLM_NIXL_SIDE_CHANNEL_HOST on each prefill server to its own address, and give the "
        "servers of one host different values of VLLM_NIXL_SIDE_CHANNEL_PORT",
        messages=("Remote NIXL agent engine ID mismatch",),
    ),
    SetUp(
        "A handshake has failed with a prefill server that announces localhost",
        cause="Its side channel is bound to localhost, which works only if both servers "
        "share a network namespace",
        advice="Unless they do, set VLLM_NIXL_SIDE_CHANNEL_HOST on the prefill server to its own address",
        messages=("NIXL transfer failure: handshake...'remote_host': 'localhost'",),
        depth=Depth.CODE,
    ),
)

_UCX = (
    SetUp(
        "UCX does not recognise GPU memory",
        cause="It was built without support for this GPU, cannot find its CUDA modules, or "
        "UCX_TLS leaves them out",
        advice="Use the NIXL wheel for your CUDA, or a UCX built for the GPU. Keep cuda_copy in UCX_TLS. If "
        "`ucx_info -d` shows no CUDA, point UCX_MODULE_DIR at the wheel's ucx folder",
        messages=("VRAM memory is detected as host by UCX",),
    ),
    SetUp(
        "UCX lacks a transport or a device that it was told to use",
        cause="UCX_TLS or UCX_NET_DEVICES names one that this container cannot see, or that this UCX was "
        "built without",
        advice="Choose from those that the line lists. For RDMA, the container needs /dev/infiniband and "
        "rdma-core. For cuda_copy and cuda_ipc, UCX must be built with CUDA",
        messages=("not available, please use one or more of",),
        depth=None,
    ),
    SetUp(
        "UCX has no transport that reaches the peer",
        cause="UCX_TLS or UCX_NET_DEVICES leaves none that both sides have and that can "
        "report a peer's failure",
        advice="Add tcp or rc to UCX_TLS on both servers, or unset it. Shared memory and "
        "cuda_ipc are not enough",
        messages=("no active messages transport to", "no usable transports/devices"),
    ),
    SetUp(
        "UCX cannot use one of the RDMA devices that it sees",
        cause="The NIC lacks a kind of queue that UCX needs, or has no address in this container's network",
        advice="Set UCX_NET_DEVICES to the NICs that are meant for KV, or leave the failing transport out "
        "of UCX_TLS. On RoCE, the NIC's interface must be in the pod, or the pod on the host's network",
        messages=(
            "uct_iface_open(...failed",
            "failed to create ... QP TX wr:",
            "ibv_modify_qp(...failed to modify to RTR",
        ),
    ),
    SetUp(
        "A NIC may not access memory that was registered with it",
        cause="GPUDirect RDMA does not work between that NIC and GPU, or the memory's owner "
        "has freed it or gone",
        advice="If the peer is alive, test with `ib_write_bw --use_cuda`, and check "
        "nvidia_peermem, ACS and the IOMMU",
        messages=("Local protection error on", "Remote access error on"),
    ),
    SetUp(
        "The RDMA driver refuses memory or a queue",
        cause="The limit on locked memory is too low, or the NIC cannot register GPU memory",
        advice="Lift `ulimit -l`, or give the container IPC_LOCK. For `Bad address`, load nvidia_peermem or "
        "use a driver with DMA-BUF",
        messages=(
            "ibv_reg_mr(address=...failed",
            "ibv_reg_dmabuf_mr(...failed",
            "ibv_create_cq(cqe=...failed",
            "Please set max locked memory (ulimit -l)",
            "Failed to register memory 0x",
            "RdmaTransport: Failed to register memory",
        ),
    ),
    SetUp(
        "A process has crashed in native code",
        cause="If the backtrace is in libucp, libuct or NIXL, the usual causes are two copies of UCX in one "
        "process, GPU memory on a transport without CUDA, and a fault of that NIXL release",
        advice="Read the backtrace, since UCX reports every crash of its process. Keep a system's or HPC-X's "
        "UCX out of LD_LIBRARY_PATH, keep cuda_copy in UCX_TLS, and try a newer NIXL",
        messages=(
            "Caught signal 11 (Segmentation fault",
            Message("Fatal Python error: Segmentation fault", connector="NixlConnector", is_common=True),
            Message("Segfault encountered", connector="NixlConnector", is_common=True),
        ),
        depth=Depth.CODE,
    ),
)

_MOONCAKE = (
    SetUp(
        "Mooncake cannot be imported",
        cause="Its package is missing, is built for another device, or cannot find its own libraries",
        advice="Install mooncake-transfer-engine for your CUDA or for Ascend. After a build from source, add "
        "/usr/local/lib and /usr/local/lib64 to LD_LIBRARY_PATH. `python -c 'import "
        "mooncake.engine'` shows the error",
        messages=(
            "Mooncake is not available",
            "Mooncake not available",
            "RuntimeError: mooncake is not available",
            "ImportError: Please install mooncake",
            "No module named 'mooncake",
            "ascend_transport.so: cannot open shared object file",
            "libtransfer_engine.so: cannot open shared object file",
            "libmooncake...: cannot open shared object file",
        ),
    ),
    SetUp(
        "Mooncake's transfer engine does not start",
        cause="It cannot use the protocol, the device or the address that it was given",
        advice="Read Mooncake's own lines before this one. Check the protocol, the device's name and "
        "VLLM_HOST_IP, and that the container has the RDMA devices, or on Ascend /etc/hccn.conf",
        messages=(
            "Mooncake Transfer Engine initialization failed",
            "TransferEngine initialization failed with ret_value",
            "Failed to initialize AdxlEngine",
        ),
        depth=Depth.CODE,
    ),
    SetUp(
        "Mooncake has found no RDMA device, which matters unless TCP is meant",
        cause="The host has none, or the container cannot see it",
        advice="Give the container /dev/infiniband and rdma-core, and check with ibv_devinfo",
        messages=("No RDMA devices found", "No available RNIC"),
        depth=None,
        is_hint=True,
    ),
    SetUp(
        "Mooncake cannot register the KV cache",
        cause="On a GPU, GPUDirect RDMA is missing or the limit on locked memory is low. On Ascend, CANN "
        "refuses that memory or that many regions",
        advice="Load nvidia_peermem and lift `ulimit -l`. On Ascend, use the driver and CANN that this "
        "vllm-ascend names for its memory mode, and read CANN's plog",
        messages=(
            "Mooncake memory registration failed",
            "Mooncake batch memory registration failed",
            "Register mem ret:",
            "exceeds HCCL per-process limit",
        ),
        depth=Depth.CODE,
    ),
    SetUp(
        "Mooncake cannot set up an RDMA connection",
        cause="The NIC refuses the port, the GID or the MTU, or has no route to the peer's NIC",
        advice="Set MC_GID_INDEX and MC_MTU to fit the fabric, name only NICs that reach each other, and "
        "test them with ib_write_bw",
        messages=("Failed to modify QP to", "Failed to modity QP to", "No suitable GID found on"),
    ),
    SetUp(
        "Mooncake over TCP has run out of local ports",
        cause="It opens connections faster than the host lets their ports be used again",
        advice="Set MC_TCP_ENABLE_CONNECTION_POOL=1, widen net.ipv4.ip_local_port_range, or use RDMA",
        messages=("TcpTransport::...Cannot assign requested address",),
    ),
    SetUp(
        "Mooncake cannot resolve a peer's address",
        cause="The peer announces a name that has no DNS entry, or an IPv6 address that "
        "this Mooncake misreads",
        advice="Set VLLM_HOST_IP on the peer to its IPv4 address",
        messages=("failed to get IP address of peer server", "Exception: resolve: Host not found"),
    ),
    SetUp(
        "Mooncake has chosen NVLink, and cannot map the peer's memory over it",
        cause="It falls back to NVLink when it sees no RDMA device, and the KV cache is not memory that it "
        "can share so",
        advice="Give both containers /dev/infiniband, so that it chooses RDMA",
        messages=("nvlink_transport.cpp...not found", "cudaIpcOpenMemHandle failed"),
    ),
    SetUp(
        "The client of the Mooncake store does not start",
        cause="It cannot reach the master or the metadata server, or cannot mount its segment",
        advice="Read Mooncake's own lines before this one. Check that mooncake_master runs at "
        "master_server_address, and the protocol and global_segment_size in MOONCAKE_CONFIG_PATH's file",
        messages=(
            "Initialize mooncake failed",
            "Initialize MooncakeDistributedStore failed",
            "Failed to create client after",
            "Failed to mount segment",
            "'MOONCAKE_CONFIG_PATH' is not set",
        ),
        depth=Depth.CODE,
    ),
    SetUp(
        "The router does not speak the protocol of vLLM's MooncakeConnector",
        cause="It sends no transfer_id, as a router for NIXL does not",
        advice="Use a router for Mooncake, which gives both legs of a request the same transfer_id",
        messages=("Missing transfer_id in kv_transfer_params from router",),
    ),
)

_ASCEND = (
    SetUp(
        "The sizes in kv_connector_extra_config are missing, or do not fit the servers",
        cause="vllm-ascend's connectors take both sides' TP and DP from `prefill` and `decode` there",
        advice="Give both servers the same tp_size and dp_size for each side, equal to its real flags. "
        "The prefill side's TP must be at least the decode side's. `kv-patches plan` tries a pair",
        messages=(
            "config has a conflicting ... parallel size",
            'assert "tp_size" in ..._parallel_config',
            'assert "dp_size" in ..._parallel_config',
            "must be greater than or equal to the decode_tp_size",
            "prefill TP size must be ",
        ),
        engine=ASCEND,
    ),
    SetUp(
        "CANN does not know the NPUs' addresses, so no KV arrives",
        cause="/etc/hccn.conf is missing from the container, or has no address for an NPU",
        advice="Mount /etc/hccn.conf and hccn_tool into the container",
        messages=("[RanktablCheck] ...is not set correctly",),
    ),
    SetUp(
        "Both servers have the same engine_id",
        cause="A decode server takes a peer with its own id for itself",
        advice="Give each server its own engine_id in --kv-transfer-config",
        messages=("Conflict engine id ... with local engine id",),
        engine=ASCEND,
    ),
    SetUp(
        "The connector's module is not where the config says",
        cause="kv_connector_module_path is from the guide of another release of vllm-ascend",
        advice="Leave kv_connector_module_path out, since vllm-ascend registers its connectors by name",
        messages=("No module named 'vllm_ascend.distributed.",),
    ),
    SetUp(
        "vllm-ascend's connector does not take this kind of parallelism",
        cause="A decode server cannot have PP, or PCP with the layerwise connector, and no "
        "server can have both",
        advice="Turn off the one that the line names",
        messages=(
            "decode pp size must be 1",
            "pp and pcp cannot open in same time",
            "Prefill context parallel is not support on decoder nodes",
        ),
        engine=ASCEND,
    ),
)

SETUP_ERRORS = (*_CONFIG, *_NIXL, *_UCX, *_MOONCAKE, *_ASCEND)
