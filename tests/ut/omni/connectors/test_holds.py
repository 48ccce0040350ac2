from kv_patches.omni.connectors.holds import Holds


def test_a_block_is_freed_once_when_its_last_hold_ends():
    holds, freed = Holds(), []
    holds.begin(0)
    holds.begin(0)
    holds.free(0, lambda: freed.append(0))
    holds.free(4096, lambda: freed.append(4096))
    holds.end(0)
    assert freed == [4096]
    holds.end(0)
    assert freed == [4096, 0]
    assert not holds


def test_a_hold_does_not_free_a_block_that_its_owner_keeps():
    holds, freed = Holds(), []
    holds.begin(0)
    holds.free(0, lambda: freed.append("first owner"))
    holds.end(0)
    holds.begin(0)
    holds.end(0)
    assert freed == ["first owner"]
