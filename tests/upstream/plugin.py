"""A pytest plugin that loads kv-patches before an engine's own tests, as a server would."""

import importlib.util

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    if importlib.util.find_spec("vllm_ascend"):
        # Its tests expect its platform, whose plugin cannot start here.
        import vllm.platforms

        vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm_ascend.platform.NPUPlatform"


@pytest.hookimpl(tryfirst=True)
def pytest_collection():
    from vllm import LLM
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    _queue_saves_that_tests_run_by_hand()
    if importlib.util.find_spec("vllm_omni"):
        import torch

        # Its Mooncake connector pins its pool, which needs a driver.
        torch.Tensor.pin_memory = lambda self, *_, **__: self
    LLM.__init__ = lambda *args, **kwargs: pytest.skip("needs a real model")


def _queue_saves_that_tests_run_by_hand():
    """The stores' tests call a sending thread's handler with a job that they have never queued."""
    from kv_patches.runtime import wrap
    from kv_patches.transfer.stores.sending import QueuedSaves

    def run(inner, queued, handle, req_meta):
        if not queued.holds.saves:
            queued.holds.queue(req_meta.req_id)
        inner(handle, req_meta)

    wrap(QueuedSaves, "run", run)


def pytest_collection_modifyitems(items):
    if importlib.util.find_spec("vllm_omni"):
        return
    for item in items:
        item.add_marker("skip_global_cleanup")  # It takes longer than the tests, and frees only GPU memory.
