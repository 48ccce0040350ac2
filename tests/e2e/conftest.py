"""End-to-end tests start real servers. Run them under tools/loopback."""

import pytest

from tests.e2e import tiny_model, workloads

pytest.register_assert_rewrite("tests.e2e.probe")


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.getoption("--device")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="session")
def expected(model, device, logs):
    """Gives, for prompts of the workloads, the tokens of one stock server with no connector."""
    from tests.e2e.pair import Single, ask_all
    from tests.e2e.server import FORK, Server, running

    tokens = {}
    with running(Server(model, log=logs / "single.log", patches="0", device=device, env=FORK)) as [server]:
        for workload in workloads.ALL:
            answers = ask_all(Single(server).complete, workload.prompts, max_tokens=workload.max_tokens)
            assert {len(answer.tokens) for answer in answers} == {workload.max_tokens}
            tokens |= {
                tuple(prompt): answer.tokens for prompt, answer in zip(workload.prompts, answers, strict=True)
            }
    return lambda prompts: [tokens[tuple(prompt)] for prompt in prompts]
