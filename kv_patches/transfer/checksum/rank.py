"""The workers' half: sums the blocks that the scheduler names, after a forward pass or a load.

The sums are made on the stream of the forward passes, and travel among the ids of the blocks that failed to
load. That set is the one part of a rank's report that every release merges without looking into it, and
that never reaches the scheduler later than the end of a load. Only a scheduler that has asked gets any.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kv_patches.engine import added_fields, children
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.transfer.checksum.messages import Holding, Order, RankSums
from kv_patches.transfer.checksum.outcomes import Reason


class Answers:
    """A rank's sums of one step, by each order's number and request.

    They are fetched from the device when the report is first read.
    """

    def __init__(self, fetch: Callable[[], dict[tuple[int, str], RankSums]]) -> None:
        self.read = functools.cache(fetch)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return Answers, (functools.partial(dict, self.read()),)


class Carried:
    """For a connector whose workers pass the offers on themselves. It is the `state_of` its worker."""

    def __init__(self, worker: object) -> None:
        self.outgoing: dict[str, str] = {}
        """On a prefill server, by request, until its KV has been sent."""
        self.incoming: dict[str, str | None] = {}
        """On a decode server, for each load that is checked. The connector fills it in before it reports."""


class Summer:
    """It is made when a worker builds its connector, and does nothing until a step has orders."""

    def __init__(self, connector: Any, config: Any, cache_config: Any) -> None:
        self._connector, self._config, self._cache_config = connector, config, cache_config
        self._caches: Mapping[str, Any] = {}
        self._due: list[Order] = []
        self._loading: dict[str, Order] = {}
        self._groups: dict[int, tuple[int | str, dict[Holding, list[Any]]]] = {}
        self._carried: list[Carried] = []
        self._layers: Any = None

    def note_caches(self, inner: Inner[None], kv_caches: Mapping[str, Any]) -> None:
        self._caches, self._groups, self._layers = dict(kv_caches), {}, None
        inner(kv_caches)

    def forget_caches(self, inner: Inner[None]) -> None:
        """From 0.35 a worker can replace its caches, and the old ones must not be kept alive."""
        self.note_caches(lambda _: inner(), {})

    def take_orders(self, inner: Inner[None], connector_metadata: object) -> None:
        inner(connector_metadata)
        if orders := vars(connector_metadata).get(added_fields.CHECKSUM_ORDERS):
            after_forward, after_load, offers = orders
            leaves = children.leaf_connectors(self._connector)
            workers = filter(None, (vars(leaf).get("connector_worker") for leaf in leaves))
            self._carried = [state_of(worker, Carried) for worker in workers]
            self._due += after_forward
            self._loading.update({order[1]: order for order in after_load})
            for carried in self._carried:
                carried.outgoing.update(offers)
                carried.incoming.update({order[1]: None for order in after_load})

    def after_finished(self, inner: Inner[Any], finished_req_ids: set[str]) -> Any:
        """Wraps `get_finished`, and from 0.30 `get_transfer_results`."""
        results = inner(finished_req_ids)
        if self._loading or self._carried:
            is_pair = isinstance(results, tuple)
            sent, loaded = results if is_pair else (results.finished_sending, results.finished_recving)
            self._due += [self._loading.pop(name) for name in loaded or () if name in self._loading]
            for name in self._loading.keys() & finished_req_ids:
                del self._loading[name]
                self._take_offer(name)
            for carried in self._carried:
                for name in sent or ():
                    carried.outgoing.pop(name, None)
        return results

    def report(self, inner: Inner[set[int]]) -> set[Any]:
        failed = inner()
        if not self._due:
            return failed
        orders, self._due = self._due, []
        offers = [self._take_offer(order[1]) for order in orders]
        try:
            return {*failed, self._sum(orders, offers)}
        except Exception:
            logger.exception("kv-patches: could not sum the KV of %r", [order[1] for order in orders])
            return failed

    def _take_offer(self, request_id: str) -> str | None:
        return next(filter(None, [each.incoming.pop(request_id, None) for each in self._carried]), None)

    def _sum(self, orders: list[Order], offers: list[str | None]) -> Answers:
        from kv_patches.transfer.checksum import layers, sums

        self._layers = self._layers or layers.RankLayers(self._config, self._cache_config, self._caches)
        place = self._layers.place
        answers = {
            order[:2]: RankSums(place.rank, place.stage, {}, {}, offer)
            for order, offer in zip(orders, offers, strict=True)
        }
        by_group: dict[int, list[tuple[RankSums, sums.BlockRun]]] = {}
        for answer, (*_, tokens, groups) in zip(answers.values(), orders, strict=True):
            for group, span, first, ids in groups:
                answer.kinds[group] = self._group(group, span)[0]
                by_group.setdefault(group, []).append(
                    (answer, sums.BlockRun(ids, first * span, span, tokens))
                )
        pending = [
            (group, holding, runs, sums.start(stacks, [run for _, run in runs]))
            for group, runs in by_group.items()
            for holding, stacks in self._groups[group][1].items()
        ]

        def fetch() -> dict[tuple[int, str], RankSums]:
            for group, holding, runs, wait in pending:
                for (answer, _), values in zip(runs, wait(), strict=True):
                    answer.sums[group, holding] = values
            return answers

        return Answers(fetch)

    def _group(self, index: int, span: int) -> tuple[int | str, dict[Holding, list[Any]]]:
        from kv_patches.transfer.checksum import sums

        if index not in self._groups:
            try:
                kind, stacks = self._layers.of_group(index, span)
                devices: Iterable[Any] = {stack.device for each in stacks.values() for stack in each}
                is_exact = all(map(sums.wraps_around, devices))
                self._groups[index] = (kind, stacks) if is_exact else (Reason.DEVICE.value, {})
            except Exception as error:
                logger.warning("kv-patches: cache group %d cannot be checksummed: %r", index, error)
                self._groups[index] = Reason.UNKNOWN_PAGES.value, {}
        return self._groups[index]


def on_built(
    inner: Inner[None], connector: Any, vllm_config: Any, role: Any, kv_cache_config: Any = None
) -> None:
    """Wraps `__init__`, since not every connector keeps its arguments."""
    inner(vllm_config, role, kv_cache_config)
    if role.name == "WORKER" and kv_cache_config is not None:
        state_of(connector, summer_of, Summer(connector, vllm_config, kv_cache_config))


def summer_of(connector: object, made: Summer | None = None) -> Summer | None:
    """For `state_of`. A scheduler's connector has none."""
    return made
