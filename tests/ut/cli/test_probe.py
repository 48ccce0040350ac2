"""The end-to-end tests run `probe` on real pairs. These are noisy, odd and broken ones."""

import json
import random
import threading

import pytest

from kv_patches.cli import main, numbers
from kv_patches.cli.pairs import client, trials
from tests.ut.cli.toy_pair import BLOCK, toy_server


@pytest.fixture
def prefill():
    with toy_server() as server:
        yield server


@pytest.fixture
def decode():
    with toy_server() as server:
        yield server


@pytest.fixture
def probe(prefill, decode, capsys, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    random.seed(0)

    def run(*arguments):
        code = main(["probe", "--json", "--prefill", prefill.url, "--decode", decode.url, *arguments])
        return code, json.loads(capsys.readouterr().out)

    return run


def completions(server):
    return [body for path, body, _ in server.seen if path == "/v1/completions"]


def pulls(server):
    return [body for body in completions(server) if "kv_transfer_params" in body]


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_sound_pair_passes_and_one_wrong_length_is_named_however_the_server_rounds(
    probe, prefill, decode, noise
):
    prefill.noise = decode.noise = noise
    code, report = probe()
    assert (code, report["ok"], report["notes"]) == (0, True, [])
    assert (report["decode"]["version"], report["decode"]["active"]) == ("7", ["a.b"])
    decode.load = lambda tokens: [0, *tokens[1:]] if len(tokens) == 2 * BLOCK + 1 else tokens
    code, report = probe()
    assert (code, report["failing_lengths"]) == (1, [33])
    assert "length of 33" in report["summary"]


@pytest.mark.parametrize(("step", "code"), [(1 / 4, 0), (2**-20, 1)])
def test_a_peer_may_differ_by_the_step_in_which_an_exact_server_rounds(probe, prefill, decode, step, code):
    prefill.step, decode.step, decode.noise = step, step, 0.1
    assert (probe()[1]["failing_lengths"] != []) is bool(code)


def test_a_server_too_noisy_to_show_a_wrong_block_does_not_pass(probe, prefill, decode):
    prefill.noise = decode.noise = 3
    code, report = probe()
    assert (code, report["ok"], {each["result"] for each in report["prompts"]}) == (2, False, {"unchecked"})


def test_a_length_at_which_a_wrong_block_would_not_show_is_unchecked(probe, prefill, decode):
    prefill.reach = decode.reach = 40
    code, report = probe("--lengths", "20,150")
    assert (code, report["unchecked_lengths"]) == (0, [150])
    assert "sound at 1 prompt lengths, and unchecked at 1" in report["summary"]


def corrupt_at(length):
    found = {"result": "corrupt", "group": 0, "ranks": [1], "tokens": [[16, 32]]}
    return lambda tokens: found if len(tokens) == length else {"result": "sound"}


def test_the_checksums_verdict_decides_however_noisy_the_servers_are(probe, prefill, decode):
    prefill.noise = decode.noise = 3
    decode.verdict, decode.has_metrics = corrupt_at(0), False
    code, report = probe()
    assert (code, {each["checked_by"] for each in report["prompts"]}) == (0, {"checksum"})
    assert report["requests"] == 1 + 2 * len(report["prompts"])
    decode.verdict = corrupt_at(64)
    code, report = probe()
    assert (code, report["failing_lengths"]) == (1, [64])
    assert "tokens 16-31 is not the prefill server's (cache group 0, decode ranks 1)" in report["summary"]


def test_it_draws_each_length_and_where_its_kv_is_wrong(prefill, decode, capsys):
    decode.verdict = corrupt_at(64)
    main(["probe", "--prefill", prefill.url, "--decode", decode.url, "--lengths", "20 64"])
    shown = capsys.readouterr().out
    assert f"20 tokens  {'=' * 32}  sound, by checksum" in shown
    assert f"64 tokens  {'=' * 8}{'X' * 8}{'=' * 16}  failed" in shown


@pytest.mark.parametrize("verdict", [{"result": "unchecked", "reason": "device"}, {"result": "corrupt"}, 7])
def test_a_load_with_no_usable_verdict_is_judged_by_log_probabilities(probe, decode, verdict):
    decode.verdict, decode.load = lambda tokens: verdict, lambda tokens: [0, *tokens[1:]]
    code, report = probe("--lengths", "40")
    assert (code, report["prompts"][0]["checked_by"]) == (1, "log-probabilities")


def test_the_decode_server_gets_no_prompt_without_a_hand_off_and_none_twice(probe, decode):
    probe(), probe()
    assert completions(decode) == pulls(decode)
    assert len({tuple(body["prompt"]) for body in pulls(decode)}) == len(pulls(decode)) > 20


def test_a_load_is_as_large_as_stated_and_finds_a_rare_fault(probe, decode):
    together, numbers = threading.Barrier(4, timeout=30), iter(range(100))

    def verdict(tokens):
        together.wait()
        return corrupt_at(len(tokens) if next(numbers) == 33 else 0)(tokens)

    decode.verdict = verdict
    code, report = probe("--lengths", "40", "--requests", "40", "--concurrency", "4")
    [found] = report["prompts"]
    assert (code, found["prompts"], found["failures"], len(pulls(decode))) == (1, 40, 1, 40)


@pytest.mark.parametrize("arguments", [("--requests", "11k"), ("--concurrency", "257"), ("--requests", "0")])
def test_a_load_past_the_limit_is_refused(probe, decode, arguments):
    with pytest.raises(SystemExit):
        probe(*arguments)
    assert decode.seen == []


def test_a_request_that_the_decode_server_fails_does_not_end_the_probe(probe, decode):
    decode.verdict = corrupt_at(0)
    decode.intercept = lambda path, body: len(body.get("prompt", ())) == 20 and (500, "the KV load failed")
    code, report = probe("--lengths", "20,30")
    assert (code, [each["result"] for each in report["prompts"]]) == (1, ["failed", "sound"])


@pytest.mark.parametrize(
    ("typed", "lengths"),
    [
        ("129,8k", [129, 8000]),
        ("129,257", [129, 257]),
        ("4,096", [4096]),
        ("17,2,048,4,096", [17, 2048, 4096]),
        ("2,500, 16,384", [2500, 16384]),
        (" 17 ; 33 , 65 ", [17, 33, 65]),
    ],
)
def test_lengths_are_read_with_or_without_separators_of_thousands(typed, lengths):
    assert numbers.counts(typed) == lengths


def test_its_requests_are_few_and_share_no_cache_with_any_other(probe, prefill, decode):
    _, report = probe()
    assert report["requests"] == len(completions(prefill) + completions(decode)) < 70
    salts = [body["cache_salt"] for body in completions(decode)]
    assert len(set(salts)) == len(salts)
    paths = {path for path, *_ in prefill.seen + decode.seen}
    assert paths == {"/v1/models", "/version", "/metrics", "/v1/completions"}


def test_lengths_lie_around_both_block_sizes_and_each_dcp_round():
    lengths = trials.boundary_lengths([16, 48], [3], longest=200)
    assert {15, 16, 17, 47, 48, 49, 63, 64, 65, 143, 144, 145} <= set(lengths)
    assert max(lengths) == 200
    assert trials.boundary_lengths([16], [], 10**6, windows=[8192])[-3:] == [2081, 4129, 8225]


@pytest.mark.parametrize("details", [None, len])
def test_right_answers_that_were_computed_and_not_pulled_fail(probe, decode, details):
    decode.details = details
    decode.load = lambda tokens: tokens if len(tokens) < 100 else None
    code, report = probe()
    assert (code, report["failing_lengths"][0]) == (1, 127)
    assert "did not pull" in report["summary"]


def test_cached_tokens_that_are_the_prefill_servers_do_not_fail_a_sound_pair(probe, decode):
    decode.details = lambda loaded: 0
    assert probe()[0] == 0


def test_loads_that_fail_and_are_computed_again_fail(probe, decode):
    decode.load = lambda tokens: decode.counters.update(failed=1) or tokens
    code, report = probe("--lengths", "40")
    assert (code, report["prompts"][0]["pull"]) == (1, "failed")


def test_other_traffic_is_never_taken_for_proof_of_a_pull(probe, decode):
    decode.meanwhile = lambda: decode.counters.update(loaded=500, computed=500)
    code, report = probe("--lengths", "40")
    assert (code, report["prompts"][0]["pull"], len(report["notes"])) == (0, "likely", 1)
    decode.details = len
    assert probe("--lengths", "40")[1]["prompts"][0]["pull"] == "confirmed"


def test_with_no_sign_of_a_pull_it_does_not_pass(probe, decode):
    decode.has_metrics = False
    code, report = probe()
    assert code == 2
    assert "nothing shows that KV was pulled" in report["summary"]


@pytest.mark.parametrize("hand_off", [None, {"remote_block_ids": [[]]}, {"remote_block_ids": None}])
def test_a_hand_off_that_would_kill_a_stock_decode_server_is_not_passed_on(probe, prefill, decode, hand_off):
    prefill.intercept = lambda path, body: (
        "kv_transfer_params" in body and (200, {"kv_transfer_params": hand_off})
    )
    code, report = probe()
    assert (code, report["failing_lengths"], pulls(decode)) == (1, [15], [])


def test_a_pull_that_hangs_ends_the_probe_at_that_length(probe, decode):
    released = threading.Event()
    decode.load = lambda tokens: released.wait(30) and tokens
    code, report = probe("--timeout", "2s")
    released.set()
    assert (code, report["failing_lengths"], len(pulls(decode))) == (1, [15], 1)
    assert "did not answer in 2 s" in report["summary"]


def test_with_mooncake_each_pull_names_the_dp_rank_that_was_asked_and_the_bootstrap_gets_no_key(
    probe, prefill, decode
):
    prefill.key = decode.key = "secret"
    with toy_server() as bootstrap:
        assert probe("--bootstrap", bootstrap.url, "--api-key", " secret\r\n")[0] == 0
    assert [headers["Authorization"] for *_, headers in bootstrap.seen] == [None]
    asked = {
        body["kv_transfer_params"]["transfer_id"]: headers["X-data-parallel-rank"]
        for _, body, headers in prefill.seen
        if "kv_transfer_params" in body
    }
    named = [body["kv_transfer_params"] for body in pulls(decode)]
    assert {(asked[each["transfer_id"]], each["remote_engine_id"]) for each in named} == {
        ("0", "first"),
        ("1", "second"),
    }


def test_a_mooncake_pair_that_looks_swapped_gets_no_request(probe, prefill, decode):
    prefill.counters.update(loaded=100, needed=900)
    code, report = probe("--bootstrap", prefill.url)
    assert (code, completions(prefill) + completions(decode)) == (2, [])
    assert "swapped" in report["summary"]


def test_a_wrong_key_is_named_and_not_shown(probe, decode, monkeypatch):
    decode.key = "secret"
    code, report = probe("--api-key", "guess")
    assert code == 2
    assert "--api-key" in report["summary"]
    assert "guess" not in json.dumps(report)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert probe()[0] == 0


def test_it_follows_no_redirect_and_uses_no_proxy(probe, prefill, monkeypatch):
    with toy_server() as other:
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        prefill.intercept = lambda path, body: body and (307, other.url + path)
        assert probe()[0] == 2
    assert other.seen == []


@pytest.mark.parametrize("path", ["/v1/models", "/v1/completions", "/query"])
@pytest.mark.parametrize("answer", ["<html>", [], {"data": [1], "choices": [{"logprobs": None}]}])
def test_a_server_that_is_not_vllm_gives_a_message(probe, prefill, decode, path, answer):
    prefill.intercept = decode.intercept = lambda asked, body: asked == path and (200, answer)
    code, report = probe("--bootstrap", decode.url)
    assert code == 2
    assert report["summary"].startswith("The pair could not be checked")


@pytest.mark.parametrize("lengths", ["1", "1m", ",".join(map(str, range(2, 40)))])
def test_lengths_past_a_limit_are_refused_before_any_completion(probe, decode, lengths):
    assert (probe("--lengths", lengths)[0], completions(decode)) == (2, [])


@pytest.mark.parametrize(
    "typed", ["d:8000", " HTTP://D:8000/ ", "http://d:8000/v1/", "d:8000/v1/completions"]
)
def test_a_url_may_be_typed_as_a_client_has_it(typed):
    assert client.url(typed) == "http://d:8000"


@pytest.mark.parametrize("typed", ["", "ftp://d", "d:port", "http://me:secret@d", "http://[::1", "d/a b"])
def test_a_bad_url_is_refused_and_not_repeated(typed, prefill, capsys):
    with pytest.raises(SystemExit):
        main(["probe", "--prefill", prefill.url, "--decode", typed])
    shown = capsys.readouterr().err
    assert "expected a URL" in shown
    assert "secret" not in shown
