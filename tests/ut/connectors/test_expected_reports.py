from kv_patches.connectors.multi.expected_reports import Admitted, ExpectedReports, Finished, StillAwaited


def admitted(*loaders):
    expected = ExpectedReports(depth=2)
    expected.begin_step([Admitted("a", frozenset(loaders))])
    return expected


def idle(expected, steps):
    for _ in range(steps):
        expected.begin_step([])
        assert expected.saves(0, []) == set()


def test_a_save_report_from_before_the_admission_is_known_waits_too():
    expected = ExpectedReports(depth=2)
    assert expected.saves(0, ["a"]) == set()
    expected.begin_step([Admitted("a", frozenset())])
    expected.begin_step([Finished("a", frozenset({0, 1}))])
    assert expected.saves(0, []) == {"a"}


def test_a_report_that_no_update_explains_goes_to_the_scheduler_in_the_end():
    expected = ExpectedReports(depth=2)
    expected.saves(0, ["a"])
    idle(expected, 1)
    expected.begin_step([])
    assert expected.saves(0, []) == {"a"}


def test_an_early_save_report_passes_when_the_finish_is_known():
    expected = admitted()
    assert expected.saves(0, ["a"]) == set()
    idle(expected, 1)
    expected.begin_step([Finished("a", frozenset({0, 1}))])
    assert expected.saves(0, []) == {"a"}


def test_a_report_from_long_before_the_finish_is_not_the_save():
    expected = admitted()
    expected.saves(0, ["a"])
    idle(expected, 2)
    expected.begin_step([Finished("a", frozenset({0}))])
    assert expected.saves(0, []) == set()
    assert expected.saves(0, ["a"]) == {"a"}


def test_each_saver_passes_once_and_no_other_child_does():
    expected = admitted()
    expected.begin_step([Finished("a", frozenset({0, 1}))])
    assert [expected.saves(child, ["a"]) for child in (0, 0, 2, 1)] == [{"a"}, set(), set(), {"a"}]
    assert len(expected) == 0


def test_only_the_loader_ends_the_load_of_an_aborted_request():
    expected = admitted(1)
    expected.begin_step([Finished("a", frozenset())])
    assert [expected.loads(child, ["a"]) for child in (0, 1)] == [set(), {"a"}]
    assert len(expected) == 0


def test_a_rank_that_takes_no_part_forgets_the_request_once_the_scheduler_has():
    expected = admitted(0)
    expected.begin_step([Finished("a", frozenset({0}))])
    expected.begin_step([Admitted("b", frozenset())])
    expected.begin_step([StillAwaited(frozenset({"b"}))])
    assert expected.still_awaited() == StillAwaited(frozenset({"b"}))


def test_a_load_that_its_request_has_left_behind_is_still_reported():
    expected = admitted(1)
    expected.begin_step([Admitted("a", frozenset())])
    assert [expected.loads(child, ["a"]) for child in (0, 1)] == [set(), {"a"}]
    expected.begin_step([Admitted("a", frozenset())])
    assert expected.loads(1, ["a"]) == set()
