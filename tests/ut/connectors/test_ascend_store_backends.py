"""The real backends of vllm-ascend's store that the simulation does not run, with a scripted client."""

from unittest import mock

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.connectors.ascend_store import failures, releases
from kv_patches.runtime.build import Build
from kv_patches.transfer.stores import gets

KEYS = ["first", "second"]
ANSWERS = {
    "memcache": {"found": [0, 0], "missing": [0, 7], "raises": OSError()},
    "yuanrong": {"found": [], "missing": ["second"], "raises": OSError()},
}


def backend_with(name, answer):
    module = pytest.importorskip(f"{releases.STORE}.backend.{name}_backend")
    kind = getattr(module, f"{name.title()}Backend")
    backend, get = kind.__new__(kind), mock.Mock(side_effect=[answer])
    client = mock.Mock(batch_get_into_layers=get, mget_h2d=get)
    vars(backend).update({"store" if name == "memcache" else "_hetero_client": client})
    vars(backend).update(_helper=mock.Mock(normalize_keys=list), _lazy_init=False)
    backend._ensure_device_ready = mock.Mock()
    return backend


@pytest.mark.skipif(
    not releases.HIDES_RESULTS.holds(Build.installed()), reason="every backend gives its results"
)
@pytest.mark.parametrize("outcome", ["found", "missing", "raises"])
@pytest.mark.parametrize("name", ANSWERS)
def test_a_load_fails_if_the_backend_only_logs_its_failed_get(name, outcome):
    backend, failed = backend_with(name, ANSWERS[name][outcome]), mock.Mock()

    def get(*columns):
        return failures.with_results(backend.get, backend, *columns)

    gets.run(lambda: failures.get(get, backend, KEYS, [[1], [2]], [[8], [8]]), "a", failed)
    assert failed.called == (outcome != "found")
