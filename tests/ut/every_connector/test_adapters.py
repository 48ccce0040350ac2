"""The real scheduler halves of the caches that make their keys from token ids, with LoRA adapters."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from tests.ut.every_connector import rig
from tests.ut.every_connector.table import QUIET, installed_rows

pytestmark = pytest.mark.patch("worker.cache-keys")

ROWS = {title: row for title, row in installed_rows().items() if row.name.startswith(("LMCache", "HF3FS"))}


def run(row, adapter):
    """The tokens that were loaded, and how each load or save that the workers hear of begins."""

    def with_adapter(scenario, *args):
        plain = scenario(*args)
        jobs = tuple(replace(job, adapter=adapter) for job in plain.jobs)
        return replace(plain, setup=replace(plain.setup, max_loras=2), jobs=jobs)

    def note(build, scheduler_output):
        metadata = build(scheduler_output)
        for each in metadata.requests:
            starts.add(tuple(each.op.token_bytes[:16] if hasattr(each, "op") else each.token_ids[:4]))
        return metadata

    with wrap(rig, "scenario", with_adapter):
        simulation, starts = rig.Run(row, QUIET), set()
    wrap(simulation.scheduler.connector, "build_connector_meta", note)
    # Otherwise the scripted ranks would load the KV of the bare tokens.
    wrap(simulation.peer, "_prompt", lambda _, request: views[request.request_id])
    views = {job.id: job.view().of(job.prompt) for job in simulation.scenario.jobs}
    simulation.run()
    return simulation.loaded_tokens, starts - {()}


@pytest.mark.parametrize("title", ROWS)
def test_an_adapter_has_keys_of_its_own_and_loads_as_much(title):
    (loaded, plain), (loaded_red, red), (_, blue) = (run(ROWS[title], adapter) for adapter in range(3))
    assert loaded_red == loaded
    assert len(plain) == len(red) > 0
    assert len(plain | red | blue) == 3 * len(plain)
