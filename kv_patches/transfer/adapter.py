"""What the patches of this folder wrap. The rules that connectors share are rows of their adapters."""

from kv_patches.engine.targets import SCHEDULER, SCHEDULERS_CONNECTOR
from kv_patches.scheduler.adapter import local_prefill_rows
from kv_patches.transfer.handoff import pause, stand_ins, window
from kv_patches.transfer.handoff.adapter import prompt_rows
from kv_patches.transfer.handoff.stand_ins import StandIns
from kv_patches.transfer.handoff.window import LastWindow

ROWS = (
    pause.CORE.wrap(
        "pause_scheduler(...)", pause.pause_scheduler, pause.PATCH, uses=["_idle_state_callbacks"]
    ),
    SCHEDULER.each(
        "add_request(request)",
        StandIns.add_request,
        stand_ins.PATCH,
        rule=StandIns,
        only_if=lambda scheduler: scheduler.connector is not None,
        uses=stand_ins.SEAMS,
    ),
    *prompt_rows(stand_ins.PATCH),
    *local_prefill_rows(stand_ins.PATCH),
    SCHEDULER.each(
        "_connector_finished(request)",
        LastWindow.hand_off,
        window.PATCH,
        rule=window.of_scheduler,
        uses=window.SEAMS,
    ),
    # Outside the gate, whose offer of a copy needs the same window.
    SCHEDULERS_CONNECTOR.each(
        "get_num_new_matched_tokens(request, num_computed_tokens)",
        LastWindow.match,
        window.PATCH,
        rule=window.of_connector,
    ),
)
