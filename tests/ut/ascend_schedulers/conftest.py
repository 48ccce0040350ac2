import multiprocessing
import traceback

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Each test runs in a fork, since vllm-ascend's platform patches change vLLM for good."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run():
        try:
            pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames})
            sender.send(None)
        except BaseException:
            sender.send(traceback.format_exc())

    fork = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    fork.start()
    sender.close()
    failure = receiver.recv()
    fork.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
