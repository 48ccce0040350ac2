"""Confirms that the bytes of a load are those that the prefill server handed off.

Symptom: a decode server answers from wrong KV, with no error, for a cause that no other patch knows.

Cause: a connector reports that a transfer has ended, and nothing looks at what it left behind.

Rules:
1. The prefill ranks sum a prompt's blocks in the step that ends it, and the hand-off has the sums.
2. The decode ranks sum the loaded blocks as they report the load, and the scheduler compares before it uses
   or caches any. Both block tables come from the schedulers, so the check does not share the connector's map.
3. `kv_checksum` says what follows. With `off`, only a request that asks is checked, and only for a report.
"""

import itertools
from typing import Any

from kv_patches import setting
from kv_patches.engine import added_fields, children
from kv_patches.engine.protocols import SchedulerOutput
from kv_patches.runtime import VLLM, Inner, Patch, Side, activity, state_of
from kv_patches.scheduler.places import Places
from kv_patches.transfer import load_failures
from kv_patches.transfer.checksum import messages, outcomes, releases
from kv_patches.transfer.checksum.orders import OpenOrder
from kv_patches.transfer.checksum.outcomes import SETTING, LoadState, LoadVerdict, Mode, Reason
from kv_patches.transfer.checksum.rank import Answers

Finish = tuple[bool, dict[str, Any] | None]


def can_be_checked(connector: object, marked: bool = False) -> bool:
    """For `state_of`. The adapter of each connector that the checksum works with marks it."""
    return marked


def checks_of(owner: Any, scheduler: Any = None) -> "Checks | None":
    """For `state_of`, on a scheduler or its connector: one object for both, or None with no checks."""
    if scheduler is not None:
        return state_of(scheduler, checks_of)
    if owner.connector is None or releases.has_own_checksum(owner.vllm_config.kv_transfer_config):
        return None
    mode = outcomes.mode_of(owner.vllm_config.kv_transfer_config.kv_connector_extra_config)
    if mode > Mode.REPORT and PATCH.name in activity.OBSERVING:
        raise ValueError(
            f"{SETTING}={mode.name.lower()} fails requests, and KV_PATCHES={setting()} has the checksum "
            f"only to watch. Set {SETTING} to report, or use KV_PATCHES={setting()},{PATCH.name}"
        )
    if any(state_of(leaf, can_be_checked) for leaf in children.leaf_connectors(owner.connector)):
        return Checks(owner, mode)
    if mode:
        raise ValueError(
            f"{SETTING} works with {', '.join(PATCH.connectors)}, and this server has none of them"
        )
    return None


class Checks:
    def __init__(self, scheduler: Any, mode: Mode) -> None:
        self._scheduler, self._mode, self._numbers = scheduler, mode, itertools.count()
        parallel = scheduler.vllm_config.parallel_config
        self._ranks, self._dcp = parallel.world_size, parallel.decode_context_parallel_size
        self._prompts: dict[str, OpenOrder | None] = {}
        """The prefill legs that have been admitted, each with its order once its prompt is scheduled."""
        self._admitted: list[tuple[Any, int]] = []
        """The requests whose load this pass has begun, each with the number of tokens to load."""
        self._loads: dict[str, OpenOrder] = {}
        self._offers: dict[str, str] = {}
        """Those for the workers to pass on."""
        self._verdicts: dict[str, LoadVerdict] = {}

    def on_alloc(self, inner: Inner[None], request: Any, blocks: object, num_external_tokens: int) -> None:
        params = request.kv_transfer_params
        if not (isinstance(params, dict) and (self._mode or _asks(request))):
            return inner(request, blocks, num_external_tokens)
        is_decode_leg = params.get("do_remote_prefill")  # The connector clears it.
        inner(request, blocks, num_external_tokens)
        loader = children.loader_of(self._scheduler.connector, request.request_id)
        if is_decode_leg and num_external_tokens and state_of(loader, can_be_checked):
            self._admitted.append((request, num_external_tokens))
        if params.get("do_remote_decode"):
            self._prompts[request.request_id] = None
        places = state_of(self._scheduler, Places)
        if self._give_orders not in places.after_pass:
            places.after_pass.append(self._give_orders)
            places.before_output.insert(0, self._take_answers)  # No other rule may see them as block ids.
        return None

    def _give_orders(self, batch: Any) -> None:
        after_forward, after_load, scheduled = [], [], batch.num_scheduled_tokens
        for name in self._prompts.keys() & scheduled.keys():
            request = self._scheduler.requests[name]
            if 0 <= request.num_computed_tokens - request.num_prompt_tokens < scheduled[name]:
                self._prompts[name] = order = self._order(request, 0, request.num_prompt_tokens)
                after_forward.append(order.message)
        for request, loaded in self._admitted:
            if request.status.name == "WAITING_FOR_REMOTE_KVS":
                tokens = request.num_computed_tokens
                self._loads[request.request_id] = order = self._order(request, tokens - loaded, tokens)
                after_load.append(order.message)
        if after_forward or after_load or self._offers:
            orders = after_forward, after_load, self._offers
            vars(batch.kv_connector_metadata)[added_fields.CHECKSUM_ORDERS] = orders
        self._admitted, self._offers = [], {}

    def _order(self, request: Any, start: int, tokens: int) -> OpenOrder:
        return OpenOrder(next(self._numbers), self._scheduler, request, start, tokens)

    def _take_answers(self, batch: SchedulerOutput, output: Any) -> Any:
        report = output.kv_connector_output
        if not report:
            return output
        for answers in [each for each in report.invalid_block_ids if isinstance(each, Answers)]:
            report.invalid_block_ids.remove(answers)
            for (number, name), sums in answers.read().items():
                for order in (self._prompts.get(name), self._loads.get(name)):
                    if order and order.number == number:
                        order.answers[sums.rank] = sums
        if self._loads:
            self._judge_finished_loads(report)
        return output

    def _judge_finished_loads(self, report: Any) -> None:
        by_request = releases.fails_by_request(report)
        failed = {*report.failed_recving} if by_request else set()
        if bad := report.invalid_block_ids:
            failed |= {name for name, order in self._loads.items() if not bad.isdisjoint(order.blocks)}
        for name in failed:
            self._loads.pop(name, None)
        for name in self._loads.keys() & (report.finished_recving or ()):
            order = self._loads.pop(name)
            verdict = self._judge(order)
            if _asks(order.request):
                self._verdicts[name] = verdict
            if outcomes.passes(verdict, self._mode, order.request):
                continue
            if by_request:
                report.failed_recving.add(name)
            else:
                report.invalid_block_ids |= order.blocks

    def _judge(self, order: OpenOrder) -> LoadVerdict:
        from kv_patches.transfer.checksum import verdicts

        answers = list(order.answers.values())
        if len(answers) < self._ranks:
            return LoadVerdict(LoadState.UNCHECKED, Reason.MISSING_RANK)
        carried = next((each.offer for each in answers if each.offer), None)
        text = carried or (order.request.kv_transfer_params or {}).get(added_fields.CHECKSUM)
        if not (offer := messages.read_offer(text)):
            return LoadVerdict(LoadState.UNCHECKED, Reason.MALFORMED if text else Reason.NO_CHECKSUM)
        verdict = verdicts.judge(offer, answers, order.extents, order.tokens, self._dcp)
        if verdict.result is LoadState.SOUND and not order.has_every_group:
            return LoadVerdict(LoadState.UNCHECKED, Reason.UNKNOWN_PAGES)
        return verdict

    def on_finish(self, inner: Inner[Finish], request: Any) -> Finish:
        holds, answer = inner(request)
        name = request.request_id
        self._loads.pop(name, None)
        if (order := self._prompts.pop(name, None)) and holds and len(order.answers) == self._ranks:
            from kv_patches.transfer.checksum import verdicts

            answers, has_gone_on = list(order.answers.values()), request.num_computed_tokens > order.tokens
            offer = verdicts.offer(answers, order.extents, order.tokens, self._dcp, has_gone_on).text()
            if answer and answer.get("do_remote_prefill"):
                answer |= {added_fields.CHECKSUM: offer} | (
                    {added_fields.CHECK: True} if _asks(request) else {}
                )
            else:
                self._offers[name] = offer
        if verdict := self._verdicts.pop(name, None):
            answer = {**(answer or {}), added_fields.VERDICT: verdict.as_json()}
        return holds, answer


def _asks(request: Any) -> bool:
    """A router replaces `kv_transfer_params`, but passes `vllm_xargs` on to both legs."""
    extra = (request.sampling_params and request.sampling_params.extra_args) or {}
    return bool((request.kv_transfer_params or {}).get(added_fields.CHECK) or extra.get(added_fields.CHECK))


PATCH = Patch(
    name="worker.kv-checksum",
    symptom="A decode server answers from other KV than the prefill server computed, and nothing shows it",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/12244",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    needs=load_failures.NEEDS,
    observes=True,
    connector="NixlConnector",
    other_connectors=(
        "MooncakeConnector",
        "MooncakeConnectorV1",
        "MooncakeHybridConnector",
        "MooncakePullConnector",
    ),
    messages=("KV checksum mismatch",),
    cause="The bytes that a load left behind are not those that the prefill server handed off",
    side=Side.BOTH,
)
