"""What every run must show, whatever happened in it."""

import json
import subprocess
import sys


def assert_right(answers, expected):
    assert [answer.tokens or answer for answer in answers] == expected


def assert_right_or_failed(answers, expected):
    """A failure is the server's own error for the request: no hang, and no broken connection."""
    for answer, tokens in zip(answers, expected, strict=True):
        assert answer.tokens == tokens or answer.failed


def assert_alive_and_drained(*servers, limit_s=30):
    for server in servers:
        assert server.is_ready(), f"{server.log} ends with:\n{server.output()[-6000:]}"
        server.wait_until_empty(limit_s)


def preemptions(server):
    return server.metric("vllm:num_preemptions_total")


def loaded_tokens(server):
    """The prompt tokens whose KV came through the connector."""
    return server.metric("vllm:external_prefix_cache_hits_total")


def explained(*servers):
    """The patches that `kv-patches explain` names for the servers' logs. None is an error without one."""
    command = [sys.executable, "-m", "kv_patches.cli", "explain", "--json", *(each.log for each in servers)]
    faults = json.loads(subprocess.check_output(command))["faults"]
    named = {fault["patch"] for fault in faults if fault["patch"] or fault["kind"] != "report"}
    return named.union(*(fault["aftermath"] for fault in faults))


def run_probe(prefill, decode, *arguments):
    """The exit code of `kv-patches probe`, and its report."""
    command = [sys.executable, "-m", "kv_patches.cli", "probe", "--json", *map(str, arguments)]
    done = subprocess.run(
        [*command, "--prefill", prefill.url, "--decode", decode.url], stdout=subprocess.PIPE
    )
    print(done.stdout.decode())
    return done.returncode, json.loads(done.stdout)
