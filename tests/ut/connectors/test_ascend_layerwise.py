import copy
import itertools
import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("vllm_ascend")

import httpx

from kv_patches.connectors.ascend_layerwise import heartbeats, loads, preemptions, signals
from kv_patches.connectors.ascend_layerwise.signals import DONE, FAILED
from kv_patches.connectors.ascend_mooncake import questions
from kv_patches.engine import added_fields
from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import state_of, wrap
from kv_patches.transfer.handoff.check import SAMPLE, SAMPLES
from kv_patches.verify.harness.dcp.copy_engine import StalledPath
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.handoff.layerwise import fleet

failures = pytest.mark.patch("worker.ascend-layerwise-failures")
parameters = pytest.mark.patch("worker.ascend-parameters")
policies = pytest.mark.parametrize(("policy", "failure"), [("fail", "error"), ("recompute", "right")])
PROMPT = list(range(10))
TIMEOUT_S = 480


@pytest.fixture
def servers():
    with fleet() as servers:
        yield servers


@pytest.fixture
def clock(monkeypatch):
    """The decode ranks'."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(loads, "time", clock)
    return clock


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def await_notice(decode):
    wait_for(lambda: state_of(decode.worker.kv_recv_layer_thread, loads._notices))


def as_stock(asked):
    return {name: value for name, value in asked.items() if "kv_patches" not in name}


@parameters
@pytest.mark.parametrize("passed_on", [dict, as_stock])
def test_each_prompt_is_served_from_its_own_kv(servers, passed_on):
    prefill, decode = servers.start("kv_producer", token_budget=16), servers.start("kv_consumer")
    lengths = (2, 3, 4, 5, 8, 9, 21)
    for length in lengths:
        prompt = range(length, 2 * length)
        prefill.add(str(length), prompt, passed_on(decode.ask(str(length), prompt)))
    prefill.run()
    assert decode.run() == {str(length): "right" for length in lengths}
    assert decode.computed == len(lengths)
    assert prefill.is_idle
    assert decode.is_idle


@parameters
@policies
@pytest.mark.parametrize(
    ("other", "passed_on"),
    [([7] * 10, dict), (PROMPT[:8], dict), (PROMPT * 2, as_stock), (PROMPT[:3], as_stock)],
)
def test_the_kv_of_another_prompt_is_not_written(servers, policy, failure, other, passed_on):
    prefill = servers.start("kv_producer")
    decode = servers.start("kv_consumer", kv_load_failure_policy=policy)
    prefill.add("mixed-up", other, passed_on(decode.ask("mixed-up", PROMPT)))
    prefill.add("sound", PROMPT, decode.ask("sound", PROMPT))
    prefill.run()
    assert decode.run() == {"mixed-up": failure, "sound": "right"}
    assert prefill.is_idle
    assert decode.is_idle


@failures
@policies
@pytest.mark.parametrize("failing", range(4))
def test_any_failed_write_fails_its_own_load_alone(servers, policy, failure, failing):
    """The long prompt has two chunks of two layers. The other request is the last of its step."""
    prefill = servers.start("kv_producer", token_budget=16)
    broken, sound = (servers.start("kv_consumer", kv_load_failure_policy=policy) for _ in range(2))
    writes = itertools.count()
    servers.wire.is_broken = lambda server: server is broken and next(writes) == failing
    prefill.add("long", range(20), broken.ask("long", range(20)))
    prefill.add("other", PROMPT, sound.ask("other", PROMPT))
    prefill.run()
    assert (broken.run(), sound.run()) == ({"long": failure}, {"other": "right"})
    assert sound.computed == 1
    assert broken.is_idle


@failures
def test_a_failed_load_does_not_end_a_request_that_shares_its_prefix(servers):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer", prefix_caching=True)
    prefill.add("first", PROMPT, decode.ask("first", PROMPT))
    prefill.run()
    decode.run()
    decode.ask("failing", [*PROMPT, 1, 2, 3])
    asked = decode.ask("sharing", [*PROMPT, 4, 5, 6])
    decode.signal(FAILED, "failing", 1, "rank 0")
    decode.run()
    prefill.add("sharing", [*PROMPT, 4, 5, 6], asked)
    prefill.run()
    assert decode.run() == {"first": "right", "failing": "error", "sharing": "right"}


@failures
@policies
@pytest.mark.parametrize("kinds", [(FAILED, DONE), (DONE, FAILED), (FAILED, FAILED)])
def test_a_failed_load_keeps_its_blocks_until_the_last_rank_has_stopped(servers, policy, failure, kinds):
    decode = servers.start("kv_consumer", kv_load_failure_policy=policy)
    decode.ask("load", PROMPT)
    decode.signal(kinds[0], "load", 2, "rank 0" + signals.HAS_STOPPED)
    decode.run()
    assert not decode.is_idle
    assert not decode.computed
    decode.signal(kinds[1], "load", 2, "rank 1" + signals.HAS_STOPPED)
    assert decode.run() == {"load": failure}
    assert decode.is_idle


@failures
def test_a_failure_that_comes_before_the_worker_knows_the_load_is_not_lost(servers):
    decode = servers.start("kv_consumer")
    decode.signal(FAILED, "load", 2, "rank 0")
    decode.ask("other", PROMPT)
    decode.ask("load", PROMPT)
    decode.signal(DONE, "load", 2, "rank 1")
    assert decode.run() == {"load": "error"}


@failures
def test_a_restarted_decode_server_is_found_again(servers):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer", engine_id="fixed")
    prefill.add("before", PROMPT, decode.ask("before", PROMPT))
    prefill.run()
    decode.close()
    decode = servers.start("kv_consumer", engine_id="fixed", kv_port=decode.worker.handshake_port)
    for name in ("first", "second"):
        prefill.add(name, PROMPT, decode.ask(name, PROMPT))
        prefill.run()
    assert decode.run() == {"first": "error", "second": "right"}


@failures
def test_a_load_that_does_not_come_fails_on_time_and_its_blocks_wait_for_a_stock_servers_write(
    servers, clock
):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
    late = as_stock(decode.ask("late", PROMPT))
    clock.now = TIMEOUT_S - 1
    prefill.add("next", PROMPT, as_stock(decode.ask("next", PROMPT)))
    prefill.add("patched", PROMPT, decode.ask("patched", PROMPT))
    prefill.run()
    assert decode.run() == {"next": "right", "patched": "right"}
    clock.now = TIMEOUT_S + 1
    assert decode.run()["late"] == "error"
    assert not decode.is_idle
    prefill.add("late", PROMPT, late)
    prefill.run()
    decode.run()
    assert decode.is_idle


def serve(prefill, decode, name):
    prefill.add(name, PROMPT, decode.ask(name, PROMPT))
    prefill.run()
    assert decode.run()[name] == "right"


def assert_writes_nothing(prefill, decode, name, asked):
    """Though it shares its steps with a load that is written."""
    for tensors in decode.caches.values():
        for tensor in tensors:
            tensor.fill_(-1)
    prefill.add(name, PROMPT, asked)
    prefill.add("other", [77] * 10, decode.ask("other", [77] * 10))
    prefill.run()
    assert decode.run()["other"] == "right"
    assert {value for each in decode.caches.values() for value in each[0].unique().tolist()} <= {-1, 77}


@failures
@policies
def test_a_load_that_no_patched_server_has_frees_its_blocks_and_is_not_written_later(
    servers, clock, policy, failure
):
    prefill = servers.start("kv_producer")
    decode = servers.start("kv_consumer", kv_load_failure_policy=policy)
    late = decode.ask("late", PROMPT)
    decode.run(1)
    prefill.add("first", [77] * 10, decode.ask("first", [77] * 10))
    prefill.run()
    assert decode.run() == {"first": "right"}
    clock.now = TIMEOUT_S + 1
    assert (decode.run()["late"], decode.is_idle) == (failure, True)
    assert_writes_nothing(prefill, decode, "late", late)


@failures
def test_a_half_written_load_keeps_its_blocks_until_its_writer_has_gone_on_to_others(servers, clock):
    prefill, decode = servers.start("kv_producer", token_budget=4), servers.start("kv_consumer")
    half = prefill.add("half", PROMPT, decode.ask("half", PROMPT) | {added_fields.HEARTBEAT: None})
    prefill.run(1)
    prefill.abort(half.request_id)
    decode.run(1)
    clock.now = TIMEOUT_S + 1
    assert (decode.run(), decode.is_idle) == ({"half": "error"}, False)
    serve(prefill, decode, "next")
    assert decode.is_idle


@failures
def test_a_prefill_leg_that_is_repeated_on_another_engine_writes_nothing(servers):
    first, second, decode = map(servers.start, ("kv_producer", "kv_producer", "kv_consumer"))
    asked = decode.ask("twice", [77] * 9 + [0])
    first.add("twice", [77] * 9 + [0], dict(asked))
    first.run()
    assert decode.run() == {"twice": "right"}
    second.add("twice", [77] * 9 + [0], asked)
    servers.wire.is_broken = written = mock.Mock(return_value=False)
    second.run()
    assert not written.called


@failures
def test_a_prefill_leg_from_before_the_decode_servers_restart_writes_nothing(servers):
    decode = servers.start("kv_consumer", engine_id="decode")
    asked = decode.ask("old", PROMPT)
    decode.close()
    decode = servers.start("kv_consumer", engine_id="decode", kv_port=asked["remote_port"])
    prefill = servers.start("kv_producer")
    prefill.add("first", [77] * 10, decode.ask("first", [77] * 10))
    prefill.run()
    assert_writes_nothing(prefill, decode, "old", asked)


@failures
@policies
@pytest.mark.parametrize(
    ("tries", "is_unsent"),
    [([404], True), ([httpx.ConnectError] * 3, True), ([httpx.ReadError, 404], False), ([502], False)],
    ids=["unknown", "no proxy", "broken off", "prefill failed"],
)
def test_a_load_that_the_proxy_has_not_passed_on_ends_at_once(servers, policy, failure, tries, is_unsent):
    decode, answers = servers.start("kv_consumer", kv_load_failure_policy=policy), iter(tries)

    def proxy(request):
        if isinstance(answer := next(answers), int):
            return httpx.Response(answer)
        raise answer("scripted")

    del decode.half._access_metaserver
    decode.half.executor = ThreadPoolExecutor(1)
    vars(decode.half.metaserver_client).update(_transport=httpx.MockTransport(proxy), _mounts={})
    decode.add("load", PROMPT, {"do_remote_prefill": True, "metaserver": "http://127.0.0.1:1"})
    decode.run(1)
    decode.half.executor.shutdown()
    assert (decode.run(), decode.is_idle) == ({"load": failure} if is_unsent else {}, is_unsent)


@parameters
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_decode_server_whose_attention_would_misread_each_load_does_not_start(servers, is_quantized):
    decode = servers.start("kv_consumer")
    worker = decode.worker
    layer = SimpleNamespace(impl=SimpleNamespace(enable_kv_nz=True, fa_quant_layer=is_quantized))
    # The caches of the second call are no mapping, which shows that the connector's own code was reached.
    with (
        mock.patch.dict(worker.vllm_config.compilation_config.static_forward_context, layer=layer),
        pytest.raises(
            (AttributeError, TypeError) if is_quantized else ValueError,
            match=None if is_quantized else "enable_kv_nz",
        ),
    ):
        worker.register_kv_caches(None)


@failures
def test_a_load_outlasts_the_timeout_while_its_prefill_server_says_that_it_has_the_request(servers, clock):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
    prefill.add("queued", PROMPT, decode.ask("queued", PROMPT) | {heartbeats.INTERVAL: 0})
    decode.ask("lost", PROMPT)
    for _ in range(2):
        clock.now += TIMEOUT_S + 1
        await_notice(decode)
        assert decode.run() == {"lost": "error"}
    prefill.run()
    assert decode.run()["queued"] == "right"


@failures
def test_a_stock_prefill_server_is_awaited_for_as_long_as_the_proxy_awaits_it(servers, clock):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
    decode.half._access_metaserver.side_effect = calls = [Future(), Future()]
    prefill.add("queued", PROMPT, as_stock(decode.ask("queued", PROMPT)))
    decode.ask("dropped", PROMPT)
    clock.now += 2 * TIMEOUT_S
    calls[1].set_result(None)
    assert decode.run() == {}
    clock.now += TIMEOUT_S + 1
    assert decode.run() == {"dropped": "error"}
    prefill.run()
    assert decode.run()["queued"] == "right"


@failures
def test_a_load_fails_when_its_heartbeats_stop_though_the_proxy_still_waits(servers, clock):
    decode = servers.start("kv_consumer")
    decode.half._access_metaserver.return_value = Future()
    asked = decode.ask("frozen", PROMPT)
    questions.tell(
        asked["remote_host"], asked["remote_port"], questions.HANDSHAKE, signals.HEARTBEAT, ["frozen"]
    )
    await_notice(decode)
    assert decode.run() == {}
    clock.now += TIMEOUT_S + 1
    assert decode.run() == {"frozen": "error"}


@failures
def test_a_load_that_landed_in_time_counts_after_a_pause(servers, clock):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
    prefill.add("landed", PROMPT, as_stock(decode.ask("landed", PROMPT)))
    prefill.run()
    clock.now += 2 * TIMEOUT_S
    assert decode.run() == {"landed": "right"}


@failures
@pytest.mark.parametrize("overlaps", [False, True], ids=["in-order", "overlapping"])
def test_a_starved_prefill_server_sends_each_prompt_rightly_and_never_after_its_signal(servers, overlaps):
    """Some requests sample more than one token, and so can be preempted after their last chunk."""
    setup = Setup(async_scheduling=overlaps, pool=12, long_prefill_threshold=8)
    prefill, decode = servers.start_with("kv_producer", setup), servers.start("kv_consumer")
    draw, writer, signalled, late = random.Random(1), prefill.worker.kv_send_layer_thread, [], []

    def write(inner, send_task):
        late.extend(name for name in send_task.send_request if name in signalled)
        return inner(send_task)

    wrap(writer, "_transfer_kv_cache", write)
    wrap(writer, "callback_func", lambda inner, name: signalled.append(name) or inner(name))
    requests = []
    for _ in range(8):
        for _ in range(3):
            name, prompt = str(len(requests)), draw.sample(range(1, 99), draw.randrange(12, 34))
            requests.append(prefill.add(name, prompt, decode.ask(name, prompt), draw.choice([1, 1, 6])))
        prefill.run(40)
        decode.run(4)
    assert sum(each.num_preemptions for each in requests) >= 8
    assert decode.endings == {str(number): "right" for number in range(len(requests))}
    assert (late, len(signalled), decode.computed) == ([], len(requests), len(requests))
    assert prefill.is_idle


@failures
def test_with_context_parallelism_a_rank_that_may_have_signalled_sends_no_block_again(servers):
    prefill, decode = servers.start("kv_producer", token_budget=8), servers.start("kv_consumer")
    sizes = prefill.half.vllm_config.parallel_config
    prefill.add("long", range(22), decode.ask("long", range(22)))
    prefill.run(2)
    assert prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
    written = []
    servers.wire.is_broken = written.append

    def as_if_sharded(inner, scheduler_output):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sizes, "decode_context_parallel_size", 2)
            return inner(scheduler_output)

    wrap(prefill.half, "build_connector_meta", as_if_sharded)
    prefill.run(2)
    assert not written
    prefill.run()
    assert decode.run() == {"long": "right"}


@failures
@pytest.mark.parametrize(("is_stuck", "first"), [(False, "right"), (True, "error")])
def test_a_step_waits_for_a_queued_write_of_its_blocks_or_else_fails_that_write(
    servers, is_stuck, first, monkeypatch
):
    monkeypatch.setattr(preemptions, "LONGEST_WAIT_S", 0 if is_stuck else 30)
    prefill = servers.start_with("kv_producer", Setup(async_scheduling=False, pool=3))
    decode, path_is_free = servers.start("kv_consumer"), threading.Event()
    servers.wire.is_broken = lambda server: not path_is_free.wait(30)
    prefill.waits_for_writes = False
    for name, prompt in ("first", PROMPT), ("second", range(20, 30)):
        prefill.add(name, prompt, decode.ask(name, prompt))

    def wait(inner, holds, blocks, seconds):
        if seconds and not is_stuck:
            path_is_free.set()
        return inner(blocks, seconds)

    with wrap(SaveHolds, "wait", wait):
        prefill.run()
    path_is_free.set()
    prefill.drain()
    assert decode.run() == {"first": first, "second": "right"}


@failures
def test_a_queued_write_holds_its_blocks_by_the_schedulers_ids_and_not_the_kernels(servers):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
    prefill.worker.kernel_block_size_scale, servers.wire.is_broken = [2], lambda server: True
    prefill.add("load", PROMPT, decode.ask("load", PROMPT), max_tokens=2)
    prefill.run(1)
    [table] = prefill.scheduler.kv_cache_manager.get_block_ids("load" + prefill.suffix)
    queued = state_of(prefill.worker.kv_send_layer_thread.send_queue, preemptions.QueuedWrites)
    assert list(queued.step_blocks.values()) == [set(table)]


@failures
def test_a_write_on_a_stalled_path_never_lands_in_the_next_requests_blocks(servers):
    stalled, sound = servers.start("kv_producer"), servers.start("kv_producer")
    decode = servers.start_with("kv_consumer", Setup(async_scheduling=False, pool=3))
    stalled.waits_for_writes, servers.wire.stall = False, (stall := StalledPath())
    stalled.add("first", PROMPT, decode.ask("first", PROMPT))
    stalled.run(1)
    assert stall.began.wait(30)
    if stall.has_timed_out:
        stalled.drain()
    servers.wire.stall = None
    decode.run()
    assert not decode.is_idle
    stall.end()
    stalled.drain()
    decode.run()
    sound.add("second", range(20, 30), decode.ask("second", range(20, 30)))
    sound.run()
    assert decode.run() == {"first": "right", "second": "right"}
    assert decode.is_idle


@failures
@policies
@pytest.mark.parametrize(("after_s", "is_held"), [(1, False), (30, True)])
def test_a_stock_ranks_late_failure_keeps_the_blocks_until_its_transport_has_given_up(
    servers, clock, policy, failure, after_s, is_held, monkeypatch
):
    decode = servers.start("kv_consumer", kv_load_failure_policy=policy)
    monkeypatch.setenv("ASCEND_TRANSFER_TIMEOUT", "33000")
    decode.ask("load", PROMPT)
    clock.now += after_s
    decode.signal(FAILED, "load", 1, "rank 0")
    decode.run()
    clock.now += 2 * (10 + 33)
    decode.run()
    assert decode.is_idle != is_held
    clock.now += 3
    assert decode.run() == {"load": failure}
    assert decode.is_idle


@failures
def test_a_patched_ranks_late_failure_frees_the_blocks_and_costs_one_write(servers, clock):
    prefill, decode, writes = servers.start("kv_producer", token_budget=8), servers.start("kv_consumer"), []
    servers.wire.is_broken = lambda server: not writes.append(server)
    prefill.add("load", range(20), decode.ask("load", range(20)))
    clock.now += 30
    prefill.run()
    assert (decode.run(), len(writes)) == ({"load": "error"}, 1)
    assert decode.is_idle


def ask_twice(decode):
    """The proxy's connection breaks during the first load, and it sends the leg again."""
    first = decode.ask("twice", PROMPT)
    decode.abort("twice" + decode.suffix)
    decode.suffix = "-87654321"
    return first, decode.ask("twice", PROMPT)


@failures
@pytest.mark.parametrize("passed_on", [dict, as_stock])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("polls_between", [True, False])
def test_a_decode_leg_that_is_sent_again_runs_on_its_own_write_and_leaks_nothing(
    servers, passed_on, order, polls_between
):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
    asked = ask_twice(decode)
    for attempt in order:
        assert not decode.is_idle
        prefill.add("twice", PROMPT, passed_on(asked[attempt]))
        prefill.run()
        decode.run(8 * polls_between)
    assert (decode.run(), decode.computed) == ({"twice": "right"}, 1)
    assert decode.is_idle


@failures
def test_a_decode_leg_that_is_sent_again_does_not_wait_for_a_first_prefill_leg_that_never_comes(servers):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
    prefill.add("twice", PROMPT, ask_twice(decode)[1])
    prefill.run()
    assert decode.run() == {"twice": "right"}


@failures
@pytest.mark.parametrize("steps_between", [0, 1, 8])
def test_a_prefill_leg_that_is_sent_again_writes_nothing_after_the_first_has_signalled(
    servers, steps_between
):
    prefill = servers.start_with("kv_producer", Setup(async_scheduling=False, long_prefill_threshold=4))
    decode, events = servers.start("kv_consumer"), []
    servers.wire.is_broken = lambda server: events.append("write")
    wrap(
        prefill.worker.kv_send_layer_thread,
        "callback_func",
        lambda signal: events.append("signal") or signal(),
    )
    asked = decode.ask("twice", PROMPT)
    for prefill.suffix in "-12345678", "-87654321":
        prefill.add("twice", PROMPT, dict(asked))
        prefill.run(steps_between)
    prefill.run()
    assert events.index("signal") == len(events) - 1
    assert decode.run() == {"twice": "right"}
    assert prefill.is_idle


@failures
def test_a_stock_decode_rank_under_a_patched_scheduler_takes_the_signal_of_a_named_load(servers, monkeypatch):
    monkeypatch.setattr(loads, "_SignalSocket", lambda listener, socket: socket)
    monkeypatch.setattr(loads.AwaitedLoads, "_await", lambda *_: None)
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
    prefill.add("load", PROMPT, decode.ask("load", PROMPT))
    prefill.run()
    assert decode.run() == {"load": "right"}


@failures
@parameters
@pytest.mark.parametrize("passed_on", [dict, as_stock])
@pytest.mark.parametrize(
    ("legs", "broken"), [(["1_body", "0_body"], False), (["1_body", "0_body"], True), (["body"], False)]
)
def test_a_load_for_two_samples_ends_with_its_last_writer_on_any_dp_engine(servers, passed_on, legs, broken):
    decode = servers.start("kv_consumer")
    for index in range(2):
        params = {"do_remote_prefill": True, "metaserver": "scripted", SAMPLE: index, SAMPLES: 2}
        decode.add(f"{index}_body", PROMPT, params)
    decode.run(1)
    asked = passed_on(decode.half._access_metaserver.call_args.kwargs["message"])
    for name in legs:
        assert "right" not in decode.run().values()
        servers.wire.is_broken = lambda server, name=name: broken and name == legs[0]
        prefill = servers.start("kv_producer")
        prefill.add(name, PROMPT, copy.deepcopy(asked))
        prefill.run()
    assert decode.run() == dict.fromkeys(["0_body", "1_body"], "error" if broken else "right")
    assert decode.is_idle
