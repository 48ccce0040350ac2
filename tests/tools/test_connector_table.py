"""The manual's table of connectors says only what the tests do."""

from kv_patches.runtime.engines import OMNI
from tests.ut.every_connector.table import ROWS
from tools import connectors

WITH_A_ROW = {(row.engine, row.name) for row in ROWS if not row.module}


def test_the_connectors_said_to_run_their_scheduler_half_are_those_that_have_a_row():
    said = {(engine, name) for engine, names in connectors.SCHEDULER_HALF.items() for name in names}
    assert said == WITH_A_ROW
    assert connectors.read().keys() >= said


def test_each_registered_connector_runs_unless_its_scheduler_half_cannot_be_installed():
    registered = {each for each in connectors.read() if each[0] is not OMNI}
    others = registered - WITH_A_ROW - connectors.REAL.keys() - connectors.SCRIPTED.keys()
    assert others == connectors.NOT_INSTALLABLE.keys()
