"""What `explain` tells an operator in an incident, and of a wrong set-up. The logs are written by hand."""

import json

import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import main
from kv_patches.cli.explain import KNOWN
from kv_patches.cli.logs import peers, text
from kv_patches.cli.logs.diagnosis import Diagnosis
from kv_patches.cli.logs.outages import AFTERMATH
from tests.ut.cli.test_explain import ASCEND, NIXL, NO_BLOCKS, logged, start_up, traceback

STALE = "assert request.num_output_placeholders >= 0"
CAN_ACT = "kv-patches: can act in this server: worker.observer"
NIXL_API = "/usr/lib/python3/dist-packages/nixl/_api.py"


@pytest.fixture
def report(tmp_path, capsys):
    def run(*lines):
        (tmp_path / "log").write_text("\n".join(lines))
        assert main(["explain", "--json", str(tmp_path / "log")]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def turned_on(value):
    return f"kv-patches: on; version 0.2.0; KV_PATCHES={value}"


def failure(*last, host="10.0.0.4"):
    context = {"request_id": "a", "remote_host": host, "remote_port": 5600}
    first = logged("core.py", f"NIXL transfer failure: handshake_failed | Context: {context}")
    return [*first, *traceback(NIXL, "_nixl_handshake", "    step()", *last)]


def timed_out(request, peer, second):
    return (
        f"(Worker pid=9) WARNING 12-25 09:04:{second:02} [time_limit.py:95] kv-patches: the load of request "
        f"{request!r} has failed: {peer!r} gave no sign of its KV for 60 s (kv_load_timeout)"
    )


@pytest.mark.parametrize("chunk_bytes", [100, 1 << 20])
def test_a_frozen_prefill_server_is_named_with_its_loads_and_their_time(report, monkeypatch, chunk_bytes):
    monkeypatch.setattr(text, "CHUNK_BYTES", chunk_bytes)
    lines = [timed_out(f"r{number}", "10.0.0.4", number) for number in range(25) for _rank in range(2)]
    found = report(turned_on(1), *lines, timed_out("other", "fd00::7", 59))
    [fault] = found["faults"]
    assert (fault["kind"], fault["patch"], fault["count"]) == ("report", None, 51)
    assert (fault["first_time"], fault["last_time"]) == ("12-25 09:04:00", "12-25 09:04:59")
    assert [list(each.values())[1:] for each in found["peers"]] == [
        ["10.0.0.4", 50, 25, "12-25 09:04:00", "12-25 09:04:24"],
        ["fd00::7", 1, 1, "12-25 09:04:59", "12-25 09:04:59"],
    ]
    assert found["unknown"] == []


@pytest.mark.parametrize(
    "line",
    [
        "kv-patches: the load of request 'a' is overdue: it has held 3 blocks. Peer: remote_host='p-0'",
        "kv-patches: the load of request 'a' from 'p-0' has failed: it took over 60 s (kv_load_timeout)",
        "kv-patches: KV checksum mismatch: request 'a' from 'http://p-0:8998', cache group 0",
        "kv-patches: the pulls of ['a'] have failed: the connection to tcp://p-0:4100 has broken",
        "kv-patches: cannot ask the bootstrap server 'http://p-0:8998': ConnectError()",
        "NIXL transfer failure: transfer_failed | Context: {'remote_host': 'p-0', 'remote_port': 1}",
        "Sending to p-0:15000 failed (ret=-1) after 3",
        "Failed to connect to target: p-0:20000, status: 103900",
    ],
)
def test_a_line_counts_once_for_its_peer(report, line):
    assert [(each["peer"], each["lines"]) for each in report(line)["peers"]] == [("p-0", 1)]


def test_a_client_that_makes_up_peers_cannot_fill_the_report(report):
    found = report(*(timed_out("a", f"p{number}", 0) for number in range(peers.MOST_PEERS + 9)))
    assert len(found["peers"]) == peers.MOST_PEERS


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ("nixl._bindings.nixlRemoteDisconnectError: NIXL_ERR_REMOTE_DISCONNECT", "died or restarted"),
        ("RuntimeError: NIXL compatibility hash mismatch. Local: a, Remote: b.", "dtype"),
        ("zmq.error.Again: Resource temporarily unavailable", "side channel"),
    ],
)
def test_the_cause_in_a_traceback_is_given_in_place_of_a_patch(report, last, words):
    [fault] = report(*start_up("NixlConnector"), *failure(last))["faults"]
    assert (fault["patch"], fault["text"], fault["aftermath"]) == (None, last, ["worker.nixl-failures"])
    assert words in fault["cause"]
    has_it = f"{CAN_ACT}, worker.nixl-failures"
    for rules_it_out in ([has_it], start_up("NixlConnector", "0.35.0")):
        assert report(*rules_it_out, *failure(last))["faults"][0]["aftermath"] == []


def test_a_cause_that_is_not_known_is_shown_and_gets_no_patch(report):
    found = report(
        *failure("ValueError: the moon is in the way"), *failure("ValueError: the moon is in the way")
    )
    assert [(each["kind"], each["patch"]) for each in found["faults"]] == [("outage", None)]
    assert [(each["line"], each["text"]) for each in found["unknown"]] == [
        (5, "ValueError: the moon is in the way")
    ]


def test_a_cause_does_not_explain_a_failure_much_later(report):
    found = report(
        *failure("RuntimeError: NIXL compatibility hash mismatch."), *["ok"] * 300, *failure("OSError")
    )
    assert any("NIXL transfer failure" in each["text"] for each in found["faults"])


def test_not_found_means_a_missing_backend_at_start_up_and_a_dropped_peer_later(report):
    error = "nixl._bindings.nixlNotFoundError: NIXL_ERR_NOT_FOUND"
    [early] = report(*traceback(NIXL_API, "register_memory", error))["faults"]
    [late] = report(*traceback(NIXL_API, "make_prepped_xfer", error))["faults"]
    assert (early["kind"], late["patch"]) == ("setup", "worker.nixl-peers")


def test_a_side_channel_on_localhost_is_suspected_on_both_servers(report):
    decode = report(*failure("zmq.error.Again: Resource temporarily unavailable", host="localhost"))
    prefill = report("Releasing expired KV blocks for request a which were retrieved by 0 remote worker(s)")
    assert "localhost" in decode["faults"][0]["symptom"]
    assert all(
        "VLLM_NIXL_SIDE_CHANNEL_HOST" in each["advice"] for each in decode["faults"] + prefill["faults"]
    )


def test_a_patch_for_the_aftermath_is_not_said_to_mend_the_transfer(report):
    [fault] = report(*logged("mooncake_connector.py", "pulling kv_caches for ['a'] failed: no"))["faults"]
    assert fault["patch"] == "worker.mooncake-failures"
    assert "No patch makes the transfer succeed" in fault["advice"]


@pytest.mark.parametrize(
    ("start", "is_ruled_out", "words"),
    [
        (start_up("NixlConnector", "0.26.0+cpu"), False, "KV_PATCHES=1 fixes it"),
        (start_up("NixlConnector", "0.22.1"), False, "KV_PATCHES=1 fixes it"),
        (start_up("NixlConnector", "0.1.dev1+g2b51d23"), False, "KV_PATCHES=1 fixes it"),
        (start_up("NixlConnector", "0.35.0+cu130"), True, "does not take the patch"),
        (start_up("NixlConnector", "0.33.1"), True, "does not take the patch"),
        (start_up("NixlConnector", "0.99.0"), True, "does not take the patch"),
        (start_up("NixlConnector", "0.9.2"), True, "does not take the patch"),
        ([turned_on("observe"), CAN_ACT], False, "adding scheduler.stale-output to"),
        ([turned_on("1,-scheduler"), CAN_ACT], False, "adding scheduler.stale-output to"),
        ([turned_on(1), CAN_ACT], True, "does not act in it"),
        ([turned_on("a-later.patch"), CAN_ACT], True, "does not act in it"),
        ([turned_on("backports"), f"{CAN_ACT}, scheduler.stale-output"], True, "has the patch"),
        (["kv-patches: on; version 0.1.0; this build needs 40 of 79 patches"], True, "does not act in it"),
        (["kv-patches: first of kv_patches_x_total"], False, "does not show with which patches"),
    ],
)
def test_no_cure_is_promised_that_the_log_rules_out(report, start, is_ruled_out, words):
    [fault] = report(*start, STALE)["faults"]
    assert fault["ruled_out"] == is_ruled_out
    assert words in fault["advice"]
    assert ("KV_PATCHES=1 fixes it" in fault["advice"]) == ("KV_PATCHES=1" in words)


def test_a_server_that_only_observes_is_told_which_patch_it_lacks(report):
    [fault] = report(turned_on("observe"), "kv-patches: request 'a' hands off freed blocks: it was")["faults"]
    assert (fault["patch"], fault["side"], fault["applied"]) == ("scheduler.kv-delivery", "prefill", False)


def test_a_checksum_mismatch_is_no_reason_to_turn_patches_on(report):
    [fault] = report("kv-patches: KV checksum mismatch: request 'a' from 'p:1', cache group 0")["faults"]
    assert (fault["kind"], fault["patch"], fault["applied"]) == ("report", "worker.kv-checksum", True)


def test_a_fault_of_one_release_is_not_blamed_on_another(report):
    line = "ValueError: Cannot get 3 free blocks from the pool"
    assert report(*start_up("NixlConnector", "0.20.1"), line)["faults"]
    assert not report(*start_up("NixlConnector", "0.26.0"), line)["faults"]


def test_a_warning_that_healthy_servers_log_is_shown_only_when_something_is_wrong(report):
    line = "W1225 09:00:01.5 71 topology.cpp:71] No RDMA devices found"
    assert report(line)["faults"]
    assert not report(*start_up("MooncakeConnector"), line)["faults"]
    assert len(report(*start_up("MooncakeConnector"), line, "cudaIpcOpenMemHandle failed: x")["faults"]) == 2


SET_UP = [
    ("RuntimeError: NIXL is not available", "Install the nixl"),
    ("ModuleNotFoundError: No module named 'nixl_cu13'", "Install the nixl"),
    ("KeyError: 'UCX'", "NIXL_PLUGIN_DIR"),
    ("nixl._bindings.nixlBackendError: NIXL_ERR_BACKEND", "UCX_LOG_LEVEL"),
    ("VRAM memory is detected as host by UCX.\nnixlBackendError: NIXL_ERR_BACKEND", "UCX_MODULE_DIR"),
    (
        "UCX  WARN  network device 'ib9:1' is not available, please use one or more of: 'lo'",
        "/dev/infiniband",
    ),
    ("UCX  ERROR no active messages transport to <peer>: Unsupported operation", "Add tcp or rc"),
    ("UCX  ERROR ibv_reg_mr(address=0x1000, length=8) failed: Cannot allocate memory", "ulimit -l"),
    ("UCX  ERROR ibv_create_ah(dlid=1 sl=0) on mlx5_9 failed: Connection timed out", "UCX_IB_GID_INDEX"),
    ("UCX  ERROR connect(fd=9, dest_addr=10.0.0.4:4000) failed: Connection refused", "UCX_NET_DEVICES"),
    ("[n1:7:0:7] Caught signal 11 (Segmentation fault: at address 0x8)", "LD_LIBRARY_PATH"),
    ("Caught signal 11 (Segmentation fault: at 0x8)\n 2 libucp.so.0(ucp_ep_rkey_unpack+0x10)", "NIXL 1.5"),
    ("RuntimeError: Remote NIXL agent engine ID mismatch. Expected a,received b.", "SIDE_CHANNEL_HOST"),
    ("zmq.error.ZMQError: Address already in use (addr='tcp://n1:5600')", "SIDE_CHANNEL_PORT"),
    ("zmq.error.ZMQError: Cannot assign requested address (addr='tcp://10.0.0.4:5600')", "own address"),
    ("ValueError: Unsupported connector type: NixelConnector", "kv_connector_module_path"),
    ("RuntimeError: Mooncake Transfer Engine initialization failed.", "protocol"),
    ("RuntimeError: Mooncake memory registration failed.", "nvidia_peermem"),
    ("rdma_context.cpp:9] Failed to register memory 0x1000: Bad address [14]", "nvidia_peermem"),
    ("rdma_endpoint.cpp:9] [Handshake] Failed to modify QP to RTR", "MC_GID_INDEX"),
    ("worker_pool.cpp:9] a slice has failed: transport retry counter exceeded", "ib_write_bw"),
    ("SocketHandShakePlugin: failed to get IP address of peer server fd00::7:15000", "IPv4"),
    ("RuntimeError: Initialize mooncake failed.", "mooncake_master"),
    ("ImportError: ascend_transport.so: cannot open shared object file", "LD_LIBRARY_PATH"),
    ("Failed to transfer KV cache for request a: Mooncake transfer failed, ret: -1", "hccn_tool"),
    (
        "Failed to connect to target: 10.0.0.4:20000, status: 103900\nMooncake transfer failed, ret: -1",
        "plog",
    ),
    ("Transfer slice failed with status: 503900\nput of key k: TRANSFER_FAIL", "plog"),
    ("ValueError: KV transfer 'decode' config has a conflicting tensor parallel size.", "tp_size"),
    ("AssertionError: Conflict engine id 0 with local engine id 0.", "own engine_id"),
    ("NIXL transfer failure: transfer_exception\nNIXL_ERR_NO_TELEMETRY", "NIXL_TELEMETRY_ENABLE"),
    (
        "UCX  ERROR uct_iface_open(ud_verbs/nic0:1) failed\nCaught signal 11 (Segmentation fault)",
        "UCX_NET_DEVICES",
    ),
    ("UCX  ERROR nic0: ibv_modify_qp(QP 0x1) failed to modify to RTR: No such device", "UCX_NET_DEVICES"),
    ("UCX  ERROR Local protection error on nic0:1\nNIXL_ERR_BACKEND", "nvidia_peermem"),
    ("TcpTransport::getConnection failed: Cannot assign requested address", "CONNECTION_POOL"),
    ("ImportError: Mooncake not available", "Install mooncake"),
    ("[RanktablCheck] 'device ip' is not set correctly", "hccn.conf"),
    ("Failed to get 1 keys out of 2. error_codes=[-704].\nFailed to load blocks.", "more memory"),
]


@pytest.mark.parametrize(("lines", "words"), SET_UP)
def test_a_set_up_error_has_one_remedy_and_no_patch(report, lines, words):
    found = report(lines)
    assert {each["patch"] for each in found["faults"]} == {None}
    [advice] = {each["advice"] for each in found["faults"]}
    assert words in advice
    assert found["unknown"] == []


def test_only_errors_of_kv_transfer_are_shown_as_unknown_and_each_once(report):
    found = report(
        *logged("serving.py", "The prompt is too long"),
        *traceback("/app/load.py", "main", "    load()", "ValueError: no such model"),
        *traceback(NIXL, "_read_blocks", f"    {NO_BLOCKS}", "AssertionError"),
        *logged("mooncake_connector.py", "Request 17 fell over", "Request 18 fell over"),
        *traceback(ASCEND, "run", "    step()", "IndexError: too far"),
        "E1225 09:00:01.5 71 rdma_transport.cpp:9] \x1b]0;title\x07 a new kind of trouble",
        "WARNING 12-25 09:00:01 [new.py:1] kv-patches: a line of a later version",
    )
    assert [each["text"] for each in found["unknown"]] == [
        "Request 17 fell over",
        "IndexError: too far",
        "E1225 09:00:01.5 71 rdma_transport.cpp:9]  ]0;title  a new kind of trouble",
        "kv-patches: a line of a later version",
    ]


def test_it_reads_every_file_under_a_folder(tmp_path, capsys):
    for name in ("prefill/0.log", "decode.log", ".git/HEAD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(timed_out("a", "p", 7))
    (tmp_path / "empty").mkdir()
    assert main(["explain", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert shown.count("Patch: none is needed") == 2
    assert f"p: 1 request in 1 line of {tmp_path}/prefill/0.log, at 12-25 09:04:07" in shown
    assert main(["explain", str(tmp_path / "empty")]) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["RuntimeError: NIXL is not available"], "This is an error of the set-up"),
        (["RuntimeError:", "NIXL", "is", "not", "available"], "This is an error of the set-up"),
        (["NIXL_ERR_BACKEND"], "This is an error of the set-up"),
        (["ERROR [bold]mooncake\x1b[2J has tripped " + "x" * 9000], "(pasted):1: ERROR [bold]mooncake [2J"),
        (["the server is slow"], "No known fault"),
    ],
)
def test_it_takes_a_pasted_line(capsys, arguments, words):
    assert main(["explain", *arguments]) == 0
    assert words in capsys.readouterr().out


def test_the_tables_name_only_messages_that_a_patch_declares():
    declared = {message for patch in CATALOGUE.patches for message in patch.messages}
    replaced = {each.replaces for each in KNOWN if isinstance(each, Diagnosis) and each.replaces}
    assert (AFTERMATH | replaced) - declared == set()
