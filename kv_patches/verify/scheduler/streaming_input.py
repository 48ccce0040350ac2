from dataclasses import replace

from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server.answers import VOCABULARY
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    session = job("session", 4, 1, later_chunks=((7,),))
    simulate(Setup(pool=2), job("other", 4, 2), session)
    stopping = replace(session, max_tokens=8, stops=tuple(range(VOCABULARY)))
    simulate(Setup(), stopping)
    simulate(Setup(recurrent=True), stopping)
    return "a session kept its context through a preemption, and through a turn that ended on a stop token"
