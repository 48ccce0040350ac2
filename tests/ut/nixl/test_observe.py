"""KV_PATCHES=observe on a NIXL pair. A process cannot take patches off, so the pair runs in another."""

import json

import pytest

from tests.ut.builds import python

pytest.importorskip("vllm.utils.hashing")
pytestmark = [pytest.mark.slow, pytest.mark.patch("worker.observer")]


@pytest.fixture(scope="module")
def seen():
    done = python("-m", "tests.ut.nixl.observed", KV_PATCHES="observe")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.partition("observed: ")[2].splitlines()[0])


def lines(seen, text):
    return [line for line in seen["log"] if text in line]


def test_only_the_two_patches_that_watch_run_and_one_line_names_them(seen):
    assert seen["running"] == ["worker.observer", "worker.kv-checksum"]
    assert set(lines(seen, "can act")) == {
        "kv-patches: can act in this server: worker.observer, worker.kv-checksum"
    }


@pytest.mark.patch("scheduler.kv-delivery")
def test_each_hand_off_of_freed_blocks_is_counted_and_logged_and_still_happens(seen):
    assert seen["starved_prefill"] == {"without_blocks": ["leg0", "leg1"], "counted": 2}
    assert [line.split("'")[1] for line in lines(seen, "hands off freed blocks")] == ["leg0", "leg1"]


def test_the_count_of_freed_hand_offs_is_that_of_the_answers_without_blocks(seen):
    assert seen["starved_prefill"]["counted"] == len(seen["starved_prefill"]["without_blocks"])


def test_the_gauges_show_the_blocks_that_the_pools_lack_and_an_overdue_load_is_logged(seen):
    frozen = seen["frozen_prefill"]
    assert [frozen[kind] for kind in ("save", "load", "aborted load")] == [[3, 3]] * 3
    assert frozen["afterwards"] == [0, 0]
    assert len(lines(seen, "the load of request 'slow' is overdue")) == 1


def test_a_corrupt_load_is_reported_and_answered_as_on_stock(seen):
    assert seen["damaged_load"] == {"sound": True, "damaged is answered": True, "checked and corrupt": [2, 1]}


def test_a_checksum_that_would_fail_requests_is_refused_with_the_remedy(seen):
    refusals = seen["strict_checksums"]
    assert list(refusals) == ["enforce", "require"]
    assert all(each.endswith("KV_PATCHES=observe,worker.kv-checksum") for each in refusals.values())
