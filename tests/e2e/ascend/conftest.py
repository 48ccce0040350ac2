"""The servers here are vllm-ascend's. A test that asks for no other model gets the one with two KV heads."""

import contextlib
import functools
import json

import pytest

from tests.e2e.ascend import models
from tests.e2e.ascend.servers import AscendPair, AscendServer
from tests.e2e.pair import Single, ask_all
from tests.e2e.server import running

pytest.register_assert_rewrite("tests.e2e.ascend.layouts")


@pytest.fixture(scope="session")
def model_named(tmp_path_factory):
    return functools.cache(lambda name: models.write(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def model(model_named):
    return model_named("gqa")


@pytest.fixture(scope="session")
def single(model_named, device, logs):
    """Gives a model's stock server, with one rank, no connector and ample blocks."""

    @functools.cache
    def server(name):
        plain = ("--no-enable-prefix-caching", "--no-async-scheduling")
        log = logs / f"single-{name}.log"
        made = AscendServer(model_named(name), *plain, log=log, patches="0", device=device)
        return stack.enter_context(running(made))[0]

    with contextlib.ExitStack() as stack:
        yield server


@pytest.fixture(scope="session")
def expected(single):
    """Gives the tokens that the single server answers to each prompt."""

    @functools.cache
    def ask(model, request):
        prompts, max_tokens, fields = json.loads(request)
        answers = ask_all(Single(single(model)).complete, prompts, max_tokens=max_tokens, **fields)
        assert {answer.error or len(answer.tokens) for answer in answers} == {max_tokens}
        return [answer.tokens for answer in answers]

    def tokens(prompts, max_tokens=8, model="gqa", **fields):
        return list(ask(model, json.dumps([prompts, max_tokens, fields])))

    return tokens


@pytest.fixture(scope="session")
def pair_of(model_named, device, logs):
    """Makes an `AscendPair` for a model's name."""
    return lambda name, *layouts, **options: AscendPair(
        model_named(name), *layouts, logs=logs, device=device, **options
    )
