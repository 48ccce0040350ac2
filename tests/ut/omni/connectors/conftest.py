import time

import pytest


@pytest.fixture(scope="module")
def closing():
    """Connectors close in the background, and log when they have. That must be before pytest ends."""
    threads = []
    yield threads
    deadline = time.monotonic() + 3
    for thread in threads:
        thread.join(deadline - time.monotonic())


@pytest.fixture
def rig(closing):
    from kv_patches.verify.harness.omni_connectors import Rig

    with Rig() as rig:
        yield rig
    closing += rig.closing
