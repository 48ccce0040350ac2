from kv_patches.omni.connectors.blocks_in_use import BlocksInUse


def test_a_block_is_freed_once_when_its_last_transfer_ends():
    freed = []
    blocks = BlocksInUse(None, None)
    blocks.begin(0)
    blocks.begin(0)
    blocks.free(freed.append, 0)
    blocks.free(freed.append, 4096)
    blocks.end(0)
    assert freed == [4096]
    blocks.end(0)
    assert freed == [4096, 0]


def test_a_transfer_does_not_free_a_block_that_its_owner_keeps():
    freed = []
    blocks = BlocksInUse(None, None)
    blocks.begin(0)
    blocks.free(freed.append, 0)
    blocks.end(0)
    blocks.begin(0)
    blocks.end(0)
    assert freed == [0]
