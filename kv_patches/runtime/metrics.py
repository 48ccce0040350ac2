"""Shows the board in the server's own /metrics. Only the label `peer` holds anything from a request."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, Protocol
from weakref import WeakSet

from kv_patches.runtime import activity
from kv_patches.runtime.board import BOARD
from kv_patches.runtime.build import version_of
from kv_patches.runtime.counters import INTERVENTIONS
from kv_patches.runtime.gauges import held_in_server
from kv_patches.runtime.peers import loads_in_server
from kv_patches.runtime.wrapping import Inner


class Registry(Protocol):
    def register(self, collector: "Collector") -> None: ...


_joined: WeakSet[Registry] = WeakSet()


def join(registry: Registry | None) -> None:
    """Adds the package's metrics to a registry. vLLM serves the global one, or a multi-process one."""
    if registry is not None and registry not in _joined:
        _joined.add(registry)
        registry.register(COLLECTOR)


def join_global(module: ModuleType) -> None:
    join(module.REGISTRY)


def join_multiprocess(init: Inner[None], collector: object, registry: Registry | None) -> None:
    init(registry)
    join(registry)


def pass_dynamos_filter(export: Inner[str], registry: Registry, **options: Any) -> str:
    """Dynamo exports the prefixes that it lists. It may serve a multi-process registry on the same page."""
    from prometheus_client import REGISTRY

    if registry is REGISTRY and options.get("metric_prefix_filters"):
        options["metric_prefix_filters"] = [*options["metric_prefix_filters"], "kv_patches_"]
    return export(registry, **options)


class Collector:
    def start(self, patches: list[str]) -> None:
        """`patches` are those that this build needs and KV_PATCHES selects."""
        self._patches = patches
        # Read now: an upgrade under a running server changes the files, and not what runs.
        self._version = version_of()

    def collect(self) -> Iterator[object]:
        from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily

        info = GaugeMetricFamily("kv_patches_info", "1, with the package's version", labels=["version"])
        info.add_metric([self._version], 1)
        yield info
        counted = [each.key(reason) for each in INTERVENTIONS.values() for reason in each.reasons or [""]]
        totals = BOARD.totals([*self._patches, *counted])
        applied = GaugeMetricFamily(
            "kv_patches_applied",
            "1 if the patch is in place in a process of this server, 0 while none has imported its target",
            labels=["patch"],
        )
        active = GaugeMetricFamily(
            "kv_patches_active",
            "1 if the patch is in place, and this server's connectors and config let it act",
            labels=["patch"],
        )
        can_act = activity.among(self._patches)
        for name in self._patches:
            applied.add_metric([name], min(1, totals[name]))
            active.add_metric([name], int(name in can_act))
        yield from (applied, active)
        for name, intervention in INTERVENTIONS.items():
            counter = CounterMetricFamily(
                f"kv_patches_{name}", intervention.description, labels=intervention.labels
            )
            for reason in intervention.reasons or [""]:
                counter.add_metric([reason], totals[intervention.key(reason)])
            yield counter
        loads = CounterMetricFamily(
            "kv_patches_peer_loads",
            "Loads by their peer and what came of them",
            labels=["process", "peer", "outcome"],
        )
        for labels, count in loads_in_server():
            loads.add_metric(labels, count)
        yield loads
        requests, blocks, oldest = (
            GaugeMetricFamily(f"kv_patches_{name}", description, labels=["kind"])
            for name, description in {
                "held_requests": "Requests that wait for a transfer to end",
                "held_blocks": "Blocks that those requests hold",
                "oldest_hold_seconds": "The age of the oldest of those transfers",
            }.items()
        )
        for kind, held in held_in_server().items():
            requests.add_metric([kind], held.requests)
            blocks.add_metric([kind], held.blocks)
            oldest.add_metric([kind], held.oldest_seconds())
        yield from (requests, blocks, oldest)


COLLECTOR = Collector()
