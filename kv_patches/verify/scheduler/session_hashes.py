from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server import answers
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    session = job("session", 7, 1, later_chunks=((1, 2),))
    first_turn = (*session.prompt, *answers.answer(session.prompt, 1))
    other = job("other", 0, 3, prompt=(*first_turn, 5), arrives=12)
    simulate(Setup(prefix_caching=True, async_scheduling=False), session, other)
    return "a prompt that began with a session's first turn got no KV of its second"
