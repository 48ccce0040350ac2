import pytest

pytest.importorskip("nixl")

from tests.e2e.nixl_faults import NixlFaults

pytestmark = pytest.mark.devices(2)


class TestWiderPrefill(NixlFaults):
    prefill_tp = 2


class TestWiderDecode(NixlFaults):
    decode_tp = 2
