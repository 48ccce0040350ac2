from types import SimpleNamespace

from kv_patches.omni.connectors.blocks_in_use import BlocksInUse


def test_a_block_is_freed_once_when_its_last_transfer_ends():
    freed = []
    allocator = SimpleNamespace(free=lambda offset, size: freed.append((offset, size)))
    blocks = BlocksInUse(allocator)
    blocks.begin(0)
    blocks.begin(0)
    allocator.free(0, 10)
    allocator.free(4096, size=20)
    blocks.end(0)
    assert freed == [(4096, 20)]
    blocks.end(0)
    assert freed == [(4096, 20), (0, 10)]


def test_a_transfer_does_not_free_a_block_that_its_owner_keeps():
    freed = []
    allocator = SimpleNamespace(free=lambda offset, size: freed.append(size))
    blocks = BlocksInUse(allocator)
    blocks.begin(0)
    allocator.free(0, 10)
    blocks.end(0)
    blocks.begin(0)
    blocks.end(0)
    assert freed == [10]
