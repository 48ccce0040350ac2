import pytest

pytest.importorskip("nixl")

from tests.e2e.nixl_faults import NixlFaults


class TestEqualTp(NixlFaults):
    pass
