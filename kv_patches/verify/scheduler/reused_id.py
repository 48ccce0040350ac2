from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    simulate(Setup(), job("old", 4, 8, request_id="x", aborts=1), job("new", 5, 3, request_id="x", arrives=1))
    return "a request that took the id of an aborted one got only its own tokens"
