from kv_patches.scheduler.failed_loads import Damage, Table, trace


def test_damage_spreads_through_blocks_that_a_damaged_request_computed():
    sharer = Table("sharer", [[7, 8, 3, 9]], reads=12, writes_from=12)
    loader = Table("loader", [[1, 2, 3, 4]], reads=8, writes_from=8)
    bystander = Table("bystander", [[1, 5]], reads=4, writes_from=4)
    damage = trace({2}, [sharer, loader, bystander], [4], null=0)
    assert damage == Damage({"loader": 4, "sharer": 8}, {2, 3, 4, 9})


def test_a_request_that_only_loads_spoils_no_shared_block():
    loader = Table("loader", [[1, 2, 3], [4]], reads=12, writes_from=None)
    bystander = Table("bystander", [[1, 2, 5], [6]], reads=8, writes_from=8)
    assert trace({4}, [loader, bystander], [4, 1024], null=0) == Damage({"loader": 0}, {4})


def test_groups_count_in_their_own_block_size():
    table = Table("a", [[1, 2, 3, 4], [5, 6]], reads=16, writes_from=None)
    assert trace({4, 6}, [table], [4, 8], null=0).valid_tokens == {"a": 8}


def test_the_null_block_and_blocks_that_are_not_read_damage_nobody():
    table = Table("a", [[0, 1, 2]], reads=8, writes_from=8)
    assert trace({0, 2}, [table], [4], null=0).valid_tokens == {}
