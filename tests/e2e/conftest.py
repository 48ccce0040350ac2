"""End-to-end tests start real servers. Run them under tools/loopback."""

import pytest

from tests.e2e import tiny_model

pytest.register_assert_rewrite("tests.e2e.checks", "tests.e2e.nixl_faults", "tests.e2e.probe")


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
    """Gives the tokens that one stock server, with no connector and ample blocks, answers to each prompt."""
    from tests.e2e.pair import Single, ask_all
    from tests.e2e.server import FORK, Server, running

    def tokens(prompts, max_tokens=8, **fields):
        answers = ask_all(Single(server).complete, prompts, max_tokens=max_tokens, **fields)
        assert {answer.error or len(answer.tokens) for answer in answers} == {max_tokens}
        return [answer.tokens for answer in answers]

    plain = ("--no-enable-prefix-caching", "--no-async-scheduling")
    server = Server(model, *plain, log=logs / "single.log", patches="0", device=device, env=FORK)
    with running(server):
        yield tokens
