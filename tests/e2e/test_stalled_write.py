"""Mooncake's data path stalls past its timeout and comes back, while the side channel works throughout."""

import contextlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("vllm")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, Single, ask_all
from tests.e2e.server import FORK, running
from tests.e2e.workloads import pool

WARM_UP = [5] * 200
STALLED = tiny_model.prompts(2, 300, 301, seed=40)
LATER = tiny_model.prompts(2, 300, 301, seed=42)
# They stay in the prefix cache, and take almost every block of the pool.
BYSTANDERS = tiny_model.prompts(3, 400, 401, seed=41)
POOL_TOKENS = 1344


def output(command):
    return subprocess.check_output(command.split(), text=True)


def has_a_network_of_its_own():
    """Under tools/loopback. The test changes the routing rules, which must be nobody else's."""
    if not (shutil.which("ip") and shutil.which("ss")):
        return False
    only_loopback = output("ip -o link show up").count("\n") == 1
    return only_loopback and os.readlink("/proc/self/ns/net") != parents_network()


def parents_network():
    with contextlib.suppress(OSError):
        return os.readlink("/proc/1/ns/net")


pytestmark = pytest.mark.skipif(not has_a_network_of_its_own(), reason="it needs tools/loopback's namespace")


def data_ports(server):
    """A decode server listens only for HTTP and for Mooncake."""
    listeners = re.findall(r":(\d+) .*?pid=(\d+)", output("ss -ltnpH"))
    return {int(port) for port, pid in listeners if os.getpgid(int(pid)) == server.pid} - {server.port}


@contextlib.contextmanager
def dropping_packets_to(ports):
    with contextlib.ExitStack() as undo:

        def change(verb, rule):
            output(f"ip rule {verb} {rule}")
            undo.callback(output, f"ip rule {'del' if verb == 'add' else 'add'} {rule}")

        change("add", "pref 100 lookup local")
        change("del", "pref 0 lookup local")
        for port in ports:
            change("add", f"pref 5 ipproto tcp dport {port} blackhole")
        yield


def bytes_on_their_way(ports):
    sockets = [line.split() for line in output("ss -tnH").splitlines()]
    return sum(int(queued) for _, _, queued, _, peer in sockets if int(peer.rpartition(":")[2]) in ports)


@pytest.fixture
def servers(model, device, logs):
    options = {
        "device": device,
        "env": {**FORK, "MC_TRANSFER_TIMEOUT": "5", "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": "20"},
    }
    sides = ((PrefillServer, ()), (DecodeServer, pool(POOL_TOKENS, device)))
    with running(
        *(
            kind(model, *arguments, log=logs / f"stalled-{kind.__name__}-{on}.log", patches=on, **options)
            for kind, arguments in sides
            for on in "01"
        )
    ) as servers:
        yield servers


def test_a_write_that_times_out_lands_in_no_other_request_and_its_blocks_come_back(servers, expected):
    stock_prefill, prefill, stock_decode, decode = servers
    stock, mixed, patched = (
        Pair(stock_prefill, stock_decode),
        Pair(stock_prefill, decode),
        Pair(prefill, decode),
    )
    right = expected(BYSTANDERS)
    for index, pair in enumerate((stock, mixed, patched)):
        warm_up = [[token + index for token in WARM_UP]]
        checks.assert_right(ask_all(pair.complete, warm_up), expected(warm_up))

    stock_ports, ports, clients = data_ports(stock_decode), data_ports(decode), ThreadPoolExecutor()
    with dropping_packets_to(stock_ports | ports):
        # The first client never leaves, since that would kill a stock 0.26 engine.
        on_stock, *stalled = (
            clients.submit(ask_all, pair.complete, [prompt], timeout_s=300)
            for pair, prompt in ((stock, STALLED[0]), (mixed, STALLED[0]), (patched, STALLED[1]))
        )
        assert all(answer.failed for each in stalled for answer in each.result())
        stock_decode.wait_until(lambda: "engine returned -1" in stock_decode.output(), "its write to fail")
        decode.wait_until_empty(limit_s=40)
        assert bytes_on_their_way(ports) and bytes_on_their_way(stock_ports)
        checks.assert_right(ask_all(Single(decode).complete, BYSTANDERS, 1), right)
        checks.assert_right(ask_all(Single(stock_decode).complete, BYSTANDERS, 1), right)
    decode.wait_until(lambda: not bytes_on_their_way(stock_ports | ports), "the stalled writes to end", 90)

    cached = decode.metric("vllm:prefix_cache_hits_total")
    checks.assert_right(ask_all(Single(decode).complete, BYSTANDERS, 1), right)
    assert decode.metric("vllm:prefix_cache_hits_total") - cached > 0.9 * sum(map(len, BYSTANDERS))
    if not on_stock.done():
        assert stock_decode.metric("vllm:kv_cache_usage_perc") > 0
    else:  # From 0.30 it fails the request, and gives its blocks to the bystanders.
        assert [answer.tokens for answer in ask_all(Single(stock_decode).complete, BYSTANDERS, 1)] != right

    loaded = checks.loaded_tokens(decode)
    for pair, prompt in zip((mixed, patched), LATER, strict=True):
        checks.assert_right(ask_all(pair.complete, [prompt]), expected([prompt]))
    assert checks.loaded_tokens(decode) - loaded == sum(map(len, LATER))
    assert decode.metric("kv_patches_closed_transfer_engines_total") >= 1
    checks.assert_alive_and_drained(prefill, decode)
