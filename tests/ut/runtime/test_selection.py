import pytest

from kv_patches import setting
from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.errors import StartupRefused

EVERY = {patch.name for patch in CATALOGUE.patches}
SCHEDULER = {name for name in EVERY if name.startswith("scheduler.")}
STALE = "scheduler.stale-output"
WATCHING = {"worker.observer", "worker.kv-checksum"}
BACKPORTS = {patch.name for patch in CATALOGUE.patches if patch.is_backport}


def selected(value):
    selection = CATALOGUE.select(value)
    return {patch.name for patch in CATALOGUE.patches if selection.includes(patch)}


@pytest.mark.parametrize("value", ["", " ", "0", "false", "No", " OFF ", '"0"', "''", ","])
def test_off_values_turn_nothing_on(monkeypatch, value):
    monkeypatch.setenv("KV_PATCHES", value)
    assert setting() is None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((word, EVERY) for word in ("1", "true", "YES", " on ", "All", "all,")),
        ("scheduler", SCHEDULER),
        (STALE, {STALE}),
        (" Scheduler . Stale_Output ", {STALE}),
        ("all,-scheduler", EVERY - SCHEDULER),
        ("1, - scheduler", EVERY - SCHEDULER),
        ("all -scheduler", EVERY - SCHEDULER),
        (f"-{STALE}", EVERY - {STALE}),
        (f"-{STALE},scheduler", SCHEDULER - {STALE}),
        (f"all,-scheduler,{STALE}", EVERY - SCHEDULER | {STALE}),
        (f"{STALE};-{STALE}", set()),
        ("Observe", WATCHING),
        (f"observe,{STALE}", WATCHING | {STALE}),
        ("observe,-worker.kv-checksum", {"worker.observer"}),
        ("backports", WATCHING | BACKPORTS),
        ("backports,-observe", BACKPORTS),
        ("backports,-scheduler", WATCHING | BACKPORTS - SCHEDULER),
        ("backports,worker.nixl-leases", WATCHING | BACKPORTS | {"worker.nixl-leases"}),
        ("backports,-nixl", WATCHING | BACKPORTS - {"worker.nixl-failures", "worker.nixl-blocks"}),
        ("all,-backports", EVERY - BACKPORTS),
    ],
)
def test_a_value_selects_what_it_says_however_it_is_typed(value, expected):
    assert selected(value) == expected


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("scheduler.stale-ouput", STALE),
        ("stale-output", STALE),
        ("all,-schedular", "scheduler"),
        ("al", "all"),
        ("backport", "backports"),
    ],
)
def test_an_unknown_name_is_refused_with_the_nearest_one(typed, meant):
    with pytest.raises(StartupRefused, match=f"Did you mean '{meant}'"):
        CATALOGUE.select(typed)


@pytest.mark.parametrize(
    "value", ["1", "scheduler", f"{STALE},scheduler.kv-delivery", "-omni", "nixl,-multi", "backports"]
)
def test_the_remedy_selects_the_same_less_one_patch(value):
    assert selected(CATALOGUE.select(value).without(STALE)) == selected(value) - {STALE}


def test_the_remedy_for_the_only_patch_is_off():
    assert CATALOGUE.select(STALE).without(STALE) == "0"


def test_a_backport_carries_a_merged_fix():
    assert {STALE, "scheduler.kv-delivery", "worker.deferred-free", "dcp.block-mapping"} <= BACKPORTS
    # The first one's pull request is open, upstream cures the second in another way, and the third has none.
    assert not {"dcp.mooncake-pairing", "scheduler.kv-both-livelock", "worker.nixl-leases"} & BACKPORTS


@pytest.mark.parametrize(
    ("value", "only_watches"),
    [
        ("observe", True),
        ("backports,scheduler", True),
        ("observe,worker.kv-checksum", False),
        ("observe,nixl", False),
        ("1", False),
    ],
)
def test_the_checksum_only_watches_unless_more_than_a_mode_selects_it(value, only_watches):
    assert CATALOGUE.select(value).only_observes(CATALOGUE["worker.kv-checksum"]) is only_watches
