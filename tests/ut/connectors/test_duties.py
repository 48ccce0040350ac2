from kv_patches.connectors.multi.duties import Admitted, Duties, Finished, Roll


def admitted(*loaders):
    duties = Duties(depth=2)
    duties.begin_step([Admitted("a", frozenset(loaders))])
    return duties


def idle(duties, steps):
    for _ in range(steps):
        duties.begin_step([])
        assert duties.saves(0, []) == set()


def test_a_save_report_from_before_the_news_of_the_admission_waits_too():
    duties = Duties(depth=2)
    assert duties.saves(0, ["a"]) == set()
    duties.begin_step([Admitted("a", frozenset())])
    duties.begin_step([Finished("a", frozenset({0, 1}))])
    assert duties.saves(0, []) == {"a"}


def test_a_report_that_no_news_explains_goes_to_the_scheduler_in_the_end():
    duties = Duties(depth=2)
    duties.saves(0, ["a"])
    idle(duties, 1)
    duties.begin_step([])
    assert duties.saves(0, []) == {"a"}


def test_an_early_save_report_passes_when_the_finish_is_known():
    duties = admitted()
    assert duties.saves(0, ["a"]) == set()
    idle(duties, 1)
    duties.begin_step([Finished("a", frozenset({0, 1}))])
    assert duties.saves(0, []) == {"a"}


def test_a_report_from_long_before_the_finish_is_not_the_save():
    duties = admitted()
    duties.saves(0, ["a"])
    idle(duties, 2)
    duties.begin_step([Finished("a", frozenset({0}))])
    assert duties.saves(0, []) == set()
    assert duties.saves(0, ["a"]) == {"a"}


def test_each_saver_passes_once_and_no_other_child_does():
    duties = admitted()
    duties.begin_step([Finished("a", frozenset({0, 1}))])
    assert [duties.saves(child, ["a"]) for child in (0, 0, 2, 1)] == [{"a"}, set(), set(), {"a"}]
    assert len(duties) == 0


def test_only_the_loader_ends_the_load_of_an_aborted_request():
    duties = admitted(1)
    duties.begin_step([Finished("a", frozenset())])
    assert [duties.loads(child, ["a"]) for child in (0, 1)] == [set(), {"a"}]
    assert len(duties) == 0


def test_a_rank_that_takes_no_part_forgets_the_request_at_the_next_roll():
    duties = admitted(0)
    duties.begin_step([Finished("a", frozenset({0}))])
    duties.begin_step([Admitted("b", frozenset())])
    duties.begin_step([Roll(frozenset({"b"}))])
    assert duties.roll() == Roll(frozenset({"b"}))
