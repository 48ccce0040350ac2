"""The places in a scheduler's step at which the rules of transfers and connectors run.

A rule adds itself to a list of `state_of(scheduler, Places)`, and its adapter has `adapter.step_rows` among
its rows. The scheduler must have a connector. A rule that has work only now and then can leave its list in
between, even while it is being called, so that a quiet step does not call it.
"""

from collections.abc import Callable

from kv_patches.engine.protocols import ModelRunnerOutput, OutputsByClient, SchedulerOutput


class Places:
    def __init__(self, scheduler: object) -> None:
        self.before_pass: list[Callable[[], object]] = []
        """Before `schedule`, and before the scheduler's own rules."""
        self.after_pass: list[Callable[[SchedulerOutput], object]] = []
        """After `schedule`, with the finished batch."""
        self.before_output: list[Callable[[SchedulerOutput, ModelRunnerOutput], ModelRunnerOutput]] = []
        """Before `update_from_output`, with the batch as planned. It returns the output to go on with."""
        self.after_output: list[Callable[[SchedulerOutput, ModelRunnerOutput, OutputsByClient], object]] = []
        """After `update_from_output`, with what the clients get."""
        self.on_nan: list[Callable[[str], object]] = []
        """Before `update_from_output`, with the id of each request whose logits have a NaN."""
