import pytest


@pytest.fixture
def fleet():
    """With a memory copy for NIXL's library, whose agents take a while to start."""
    from kv_patches.verify.harness.nixl.fleet import Fleet

    with Fleet(real_library=False) as made:
        yield made
