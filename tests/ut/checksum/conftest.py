import pytest


@pytest.fixture
def verdicts(monkeypatch):
    """What the decode schedulers have found of each load, in order."""
    from kv_patches.transfer.checksum import outcomes

    found, passes = [], outcomes.passes

    def note(verdict, *others):
        found.append(verdict)
        return passes(verdict, *others)

    monkeypatch.setattr(outcomes, "passes", note)
    return found
