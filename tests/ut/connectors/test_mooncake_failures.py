import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm import envs

from kv_patches.verify.harness.reports import mooncake
from kv_patches.verify.harness.reports.decoder import ONE_GROUP, TWO_GROUPS, Decoder, Fate, poll

pytestmark = pytest.mark.patch("worker.mooncake-failures")
not_flat = pytest.mark.skipif(mooncake.FLAT_BLOCKS, reason="0.18 has one group, and one worker for each rank")


class Servers:
    def __init__(self, windows=ONE_GROUP, policy="fail", tp=1):
        self.decoder, self.prefill = Decoder(windows, policy), mooncake.Prefill(tp)
        self.connector = mooncake.make_connector(self.decoder)
        self.worker = self.prefill.workers[0]

    def start(self, *request_ids, **parameters):
        loads = {request_id: self.decoder.admit(request_id) for request_id in request_ids}
        mooncake.pull(self.connector, self.prefill, loads, **parameters)

    def ask(self, *request_ids):
        self.start(*request_ids)
        for worker in self.prefill.workers:
            worker.await_pull()

    def fates(self):
        self.decoder.follow(self.connector)
        assert self.decoder.is_idle
        return self.decoder.fates


@pytest.fixture
def servers():
    made = []

    def make(*arguments, **options):
        made.append(Servers(*arguments, **options))
        return made[-1]

    yield make
    for each in made:
        each.prefill.die()


FAILURES = {
    "names the request": lambda s: s.worker.answer(err_reqs=["a"], err_msg="no"),
    "refuses the batch": lambda s: s.worker.answer("ERROR", err_msg="no"),
    "leaves it out": lambda s: s.worker.answer(),
    "sends nonsense": lambda s: s.worker.send(b"\xc1"),
    "dies": lambda s: s.prefill.die(),
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(("policy", "fate"), [("fail", Fate.ERROR), ("recompute", Fate.RECOMPUTED)])
@pytest.mark.parametrize("windows", [ONE_GROUP, pytest.param(TWO_GROUPS, marks=not_flat)])
def test_a_failed_pull_ends_as_the_policy_says(servers, failure, policy, fate, windows):
    pair = servers(windows, policy)
    pair.ask("a")
    FAILURES[failure](pair)
    assert pair.fates() == {"a": fate}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_spares_the_requests_of_its_batch_that_have_arrived(servers, failure):
    pair = servers()
    pair.ask("a", "b")
    pair.worker.answer("CONTINUE", ok_reqs=["b"])
    pair.decoder.follow(pair.connector, until=lambda: pair.decoder.fates["b"] is not Fate.WAITS)
    FAILURES[failure](pair)
    reports = []
    pair.decoder.hear = lambda report, hear=pair.decoder.hear: (reports.append(report), hear(report))
    assert pair.fates() == {"a": Fate.ERROR, "b": Fate.RESUMED}
    assert [name for report in reports for name in report.finished_recving or ()] == ["a"]


@pytest.mark.parametrize(
    "parameters",
    [{"remote_engine_id": "another"}, {"remote_bootstrap_addr": ""}, {"remote_bootstrap_addr": 5}],
)
def test_a_prefill_server_that_cannot_be_looked_up_fails_each_request(servers, parameters):
    pair = servers()
    for request_id in "ab":
        pair.start(request_id, **parameters)
        assert pair.fates()[request_id] is Fate.ERROR


def test_a_prefill_server_that_was_dead_before_its_first_pull_fails_the_request(servers):
    pair = servers()
    pair.prefill.die()
    pair.start("a")
    assert pair.fates() == {"a": Fate.ERROR}


def test_a_prefill_server_that_comes_back_on_other_ports_is_found(servers):
    pair = servers()
    pair.ask("a")
    pair.worker.answer(ok_reqs=["a"])
    pair.fates()
    pair.prefill.die()
    pair.prefill = mooncake.Prefill()
    pair.start("b")
    pair.fates()
    pair.ask("c")
    pair.prefill.workers[0].answer(ok_reqs=["c"])
    assert pair.fates() == {"a": Fate.RESUMED, "b": Fate.ERROR, "c": Fate.RESUMED}


def test_a_silent_prefill_worker_fails_the_request_at_the_connectors_timeout(servers, monkeypatch):
    # The connector waits 60 s longer than this.
    monkeypatch.setitem(vars(envs), "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", -59)
    pair = servers()
    pair.ask("a")
    assert pair.fates() == {"a": Fate.ERROR}


def test_layouts_that_do_not_pair_fail_the_request(servers):
    pair = servers()
    pair.prefill.workers.clear()
    pair.start("a")
    assert pair.fates() == {"a": Fate.ERROR}
    pair.worker.die()


@not_flat
@pytest.mark.parametrize("last_answer", [{"ok_reqs": ["a"]}, {"err_reqs": ["a"]}])
def test_blocks_are_kept_until_every_prefill_worker_has_answered(servers, last_answer):
    pair = servers(tp=2)
    pair.ask("a")
    pair.worker.answer(err_reqs=["a"])
    pair.decoder.follow(pair.connector, until=lambda: pair.decoder.fates["a"] is Fate.ERROR)
    pair.decoder.hear(poll(pair.connector))
    assert not pair.decoder.is_idle
    pair.prefill.workers[1].answer(**last_answer)
    assert pair.fates() == {"a": Fate.ERROR}


def test_a_failed_clean_up_pull_is_not_reported(servers):
    pair = servers()
    mooncake.pull(pair.connector, pair.prefill, {"aborted": [], "a": pair.decoder.admit("a")})
    pair.worker.await_pull()
    pair.worker.answer("ERROR")
    reported = set()
    pair.decoder.hear = lambda report: reported.update(report.finished_recving or ())
    pair.decoder.follow(pair.connector, until=lambda: reported)
    assert reported == {"a"}
