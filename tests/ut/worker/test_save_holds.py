from kv_patches.ranks.save_holds import SaveHolds


def readable(holds, save, blocks):
    with holds.reading(save, blocks) as indices:
        return [blocks[index] for index in indices]


def test_a_save_leaves_out_the_null_block_and_blocks_given_out_after_it_was_queued():
    holds = SaveHolds()
    earlier = holds.queue("a")
    holds.give_out([2])
    later = holds.queue("b")
    assert readable(holds, earlier, [0, 1, 2]) == [1]
    assert readable(holds, later, [0, 1, 2]) == [1, 2]


def test_a_cancelled_save_reads_nothing_and_the_requests_next_one_does():
    holds = SaveHolds()
    before = holds.queue("a")
    holds.cancel({"a"})
    assert (readable(holds, before, [1]), readable(holds, holds.queue("a"), [1])) == ([], [1])


def test_a_step_waits_only_while_one_of_its_own_blocks_is_being_read():
    holds = SaveHolds()
    with holds.reading(holds.queue("a"), [1, 2]):
        assert not holds.wait([2, 3], seconds=0.002)
        assert holds.wait([3], seconds=0)
    assert holds.wait([2], seconds=0)


def test_a_step_that_names_no_blocks_waits_for_the_reads_of_cancelled_saves():
    holds = SaveHolds()
    with holds.reading(holds.queue("a"), [1]):
        assert holds.wait(None, seconds=0)
        holds.cancel({"a"})
        assert not holds.wait(None, seconds=0)


def test_only_the_copy_that_reads_a_steps_block_is_waited_for_and_only_once():
    holds, waited = SaveHolds(), []
    for block in (1, 2):
        holds.watch("a", [block], finish=lambda block=block: waited.append(block))
    assert holds.wait([2], seconds=60)
    assert holds.wait([2], seconds=60)
    assert waited == [2]


def test_a_save_in_another_process_holds_its_blocks_until_it_is_over_and_is_then_forgotten():
    holds, answers = SaveHolds(), iter([False, False, True])
    holds.watch("a", [1], is_over=lambda: next(answers))
    assert not holds.wait([1], seconds=0)
    assert holds.wait([1], seconds=60)
    assert holds.saves == []
