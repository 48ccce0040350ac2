from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics import loggers, stats
from vllm.v1.outputs import KVConnectorOutput

from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup, make_request, make_scheduler, model_output

PROMPT = list(range(1, 14))


class Server:
    """One request, from the scheduler through the output processor to the Prometheus logger."""

    def __init__(self, policy: str = "fail") -> None:
        transfer = {**peer.transfer("kv_both"), "kv_load_failure_policy": policy}
        setup = Setup(async_scheduling=False, token_budget=8, transfer=transfer)
        self.offer = (0, False)
        """The tokens that the connector has, and whether it loads them asynchronously."""
        self.finish_reason: str | None = None
        self.scheduler = make_scheduler(setup)
        self.scheduler.connector.get_num_new_matched_tokens = lambda *_: self.offer
        self.request = make_request(setup, "a", PROMPT, 1)
        self.scheduler.add_request(self.request)
        self.logger = loggers.PrometheusStatLogger(self.scheduler.vllm_config)
        self._processor = OutputProcessor(None, log_stats=True)
        absent = dict.fromkeys(
            ("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")
        )
        asked = {"prompt_token_ids": PROMPT, "sampling_params": SamplingParams(max_tokens=1), **absent}
        self._processor.add_request(
            EngineCoreRequest("a", arrival_time=0, external_req_id="a", **asked), None
        )

    def step(self, **report: Any) -> None:
        batch = self.scheduler.schedule()
        names = list(batch.num_scheduled_tokens)
        sampled = [[7] if self.request.num_computed_tokens >= len(PROMPT) else [] for _ in names]
        output = model_output(
            names, sampled_token_ids=sampled, kv_connector_output=KVConnectorOutput(**report)
        )
        for result in self.scheduler.update_from_output(batch, output).values():
            counts = stats.IterationStats()
            for answer in self._processor.process_outputs(result.outputs, 1.0, counts).request_outputs:
                self.finish_reason = answer.outputs[0].finish_reason
            try:
                self.logger.record(None, counts)
            except ValueError as error:
                raise Fault(f"the API server exited: {error}") from error

    def fail_a_load(self) -> None:
        self.offer = (8, True)
        self.step()
        self.offer = (0, False)
        blocks = self.scheduler.kv_cache_manager.get_block_ids("a")[0]
        self.step(invalid_block_ids=set(blocks), finished_recving={"a"})

    def load_after_a_preemption(self) -> None:
        self.step()
        self.scheduler.reset_prefix_cache(reset_running_requests=True)
        self.offer = (8, False)
        self.step()


def reproduce() -> str:
    if hasattr(stats, "PrefillStats"):
        raise NotApplicable("this build's API server subtracts no counts of a prompt's tokens")
    for event, expected in ((Server.fail_a_load, "error"), (Server.load_after_a_preemption, "length")):
        event(server := Server())
        if server.finish_reason != expected:
            raise Fault(f"the request ended with {server.finish_reason!r}, not {expected!r}")
    return "the API server counted a request whose load failed, and one that was loaded after a preemption"
