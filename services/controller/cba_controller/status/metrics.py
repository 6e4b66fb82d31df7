"""Prometheus metrics. Those about the cluster are derived from the last snapshot at every scrape."""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cba_controller.config.schema import Config
from cba_controller.lifecycle.orders import is_failure_acknowledged
from cba_controller.lifecycle.phase import is_asleep_on_purpose, wait_of
from cba_controller.lifecycle.scope import has_managed_label
from cba_controller.lifecycle.waits import wait_began
from cba_controller.model import EventReason, Plan, Snapshot, Step, Wait
from cba_controller.status.build import roll_of
from cba_controller.status.ledger import HOUR
from cba_controller.status.schema import PowerState, Savings
from cba_controller.status.states import state_of
from cba_shared import version

_JOULES_PER_KWH = 3.6e6
_PLAN_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

_COUNTED = {
    EventReason.DRAIN_STARTED: ("autoscaler_scale_down_total", "Drains begun to take a node out of service."),
    EventReason.SHUTDOWN_SENT: ("autoscaler_shutdown_attempts_total", "Shutdown requests sent."),
    EventReason.POWERED_OFF: ("autoscaler_shutdown_success_total", "Nodes seen to go off after a request."),
    EventReason.EVICTION_FAILED: ("autoscaler_eviction_failures_total", "Evictions that failed."),
    EventReason.WAKE_STARTED: ("power_on_attempts_total", "Wakes begun."),
    EventReason.WOKE: ("power_on_successes_total", "Wakes that ended with a Ready node."),
}


class _Derived(NamedTuple):
    help: str
    labels: tuple[str, ...] = ()


_DERIVED = {
    "cba_powered_off_nodes": _Derived("1 while the node is asleep on purpose, else 0.", ("node",)),
    "cba_node_wake_failed": _Derived("1 from a failed wake until it is back or acknowledged.", ("node",)),
    "cba_node_set_aside": _Derived(
        "1 while it is failed: it did not wake, or hung in a shutdown.", ("node",)
    ),
    "cba_node_drain_start_time_seconds": _Derived("When the drain under way began, in Unix time.", ("node",)),
    "cba_nodes": _Derived("Nodes, by power state and the reason for it.", ("state", "reason")),
    "cba_pending_pods": _Derived("Pods that the scheduler cannot place, by reason.", ("reason",)),
    "cba_cluster_load": _Derived("The aggregate load per core."),
    "cba_ceiling_nodes": _Derived("The most nodes that a ceiling in force allows on.", ("ceiling",)),
    "cba_ceiling_nodes_on": _Derived("The nodes that count towards it.", ("ceiling",)),
    "cba_released": _Derived("1 while `cba release` is in force."),
    "cba_roll_halted": _Derived("1 while replacement is halted for want of a successor."),
    "cba_replacements_in_progress": _Derived("Nodes that are being replaced."),
    "cba_replacements_queued": _Derived("Nodes that wait to be replaced."),
    "cba_machine_off_seconds_total": _Derived("Time that machines have spent off, across restarts."),
    "cba_machine_could_be_off_seconds_total": _Derived("Time that they could have spent off, in dry runs."),
    "cba_estimated_energy_saved_joules_total": _Derived("Time off times idle watts less those asleep."),
    "cba_measured_energy_saved_joules_total": _Derived("The part of that which rests on meters alone."),
}

_Series = Mapping[tuple[str, ...], float]


def _single(value: float | None) -> _Series:
    return {} if value is None else {(): value}


def _about_nodes(snapshot: Snapshot, plan: Plan, config: Config, now: float) -> dict[str, _Series]:
    asleep: dict[tuple[str, ...], float] = {}
    wake_failed, set_aside, draining = dict(asleep), dict(asleep), dict(asleep)
    kinds: Tally[tuple[str, ...]] = Tally()
    for name, node in snapshot.nodes.items():
        state, since = state_of(node)
        verdict = plan.nodes.get(name)
        kinds[state.value, verdict.reason.value if verdict else ""] += 1
        failed = state in (PowerState.FAILED, PowerState.WAKING)
        on_purpose = is_asleep_on_purpose(node) or (failed and is_failure_acknowledged(node, config, now))
        if on_purpose or has_managed_label(node, config):
            asleep[name,] = on_purpose
        if failed and not on_purpose and node.history.wakes is False:
            wake_failed[name,] = 1
        if state is PowerState.FAILED and not on_purpose:
            set_aside[name,] = 1
        if state is PowerState.DRAINING:
            draining[name,] = since
    for entry in snapshot.state.replacements:
        if entry.step is Step.DRAINING:
            draining[entry.node,] = entry.since
    for (name,), began in list(draining.items()):
        # The waits before the first eviction have limits of their own.
        if drained := snapshot.nodes.get(name):
            draining[name,] = max(began, wait_began(drained))
            if wait_of(drained) in (Wait.WORK, Wait.ROOM):
                del draining[name,]
    return {
        "cba_powered_off_nodes": asleep,
        "cba_node_wake_failed": wake_failed,
        "cba_node_set_aside": set_aside,
        "cba_node_drain_start_time_seconds": draining,
        "cba_nodes": kinds,
    }


def _about_cluster(snapshot: Snapshot, plan: Plan) -> dict[str, _Series]:
    roll = roll_of(snapshot, plan)
    return {
        "cba_pending_pods": Tally((verdict.reason.value,) for verdict in plan.pods.values()),
        "cba_cluster_load": _single(plan.cluster_load),
        "cba_ceiling_nodes": {(ceiling.name.strip("`"),): ceiling.nodes for ceiling in plan.ceilings},
        "cba_ceiling_nodes_on": {(ceiling.name.strip("`"),): ceiling.on for ceiling in plan.ceilings},
        "cba_released": _single(snapshot.state.released),
        "cba_roll_halted": _single(roll.halted),
        "cba_replacements_in_progress": _single(len(roll.in_progress)),
        "cba_replacements_queued": _single(len(roll.queue)),
    }


def _about_savings(savings: Savings) -> dict[str, _Series]:
    kwh = savings.estimated_kwh
    return {
        "cba_machine_off_seconds_total": _single(savings.machine_hours * HOUR),
        "cba_machine_could_be_off_seconds_total": _single(savings.could_be_off_hours * HOUR),
        "cba_estimated_energy_saved_joules_total": _single(None if kwh is None else kwh * _JOULES_PER_KWH),
        "cba_measured_energy_saved_joules_total": _single(savings.measured_kwh * _JOULES_PER_KWH),
    }


def _families(values: Mapping[str, _Series]) -> Iterator[Metric]:
    for name, series in values.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, _DERIVED[name].help, labels=_DERIVED[name].labels)
        for labels, value in series.items():
            family.add_metric(labels, value)
        yield family


class _Scrape(Collector):
    def __init__(self, own: Collector, derived: Mapping[str, _Series]) -> None:
        self._own, self._derived = own, derived

    def collect(self) -> Iterable[Metric]:
        return [*self._own.collect(), *_families(self._derived)]


class Metrics:
    """The counters and gauges of this process. `render` adds those that are derived from a plan."""

    def __init__(self, config: Config) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._config = config
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="cba", registry=registry)
        self._counters = {what: Counter(*texts, registry=registry) for what, texts in _COUNTED.items()}
        self._events = Counter("cba_events_total", "Events, by reason.", ["reason"], registry=registry)
        # A series that is born at 1 shows no increase.
        for what in EventReason:
            self._events.labels(what.value)
        self._evaluations = Counter("autoscaler_evaluation_total", "Whole plans made.", registry=registry)
        self._durations = Histogram(
            "cba_plan_duration_seconds",
            "Time to make a whole plan.",
            buckets=_PLAN_BUCKETS,
            registry=registry,
        )
        self.leader = Gauge("cba_leader", "1 on the replica that holds the Lease.", registry=registry)
        self.stale = Gauge("cba_cache_stale", "1 while the watch cache may be behind.", registry=registry)
        Gauge("cba_dry_run", "1 in a dry run.", registry=registry).set(config.dry_run)
        Gauge("cba_build_info", "The release.", ["version"], registry=registry).labels(version()).set(1)

    def evaluated(self, seconds: float) -> None:
        self._evaluations.inc()
        self._durations.observe(seconds)

    def count(self, what: EventReason) -> None:
        self._events.labels(what.value).inc()
        if what in self._counters:
            self._counters[what].inc()

    def render(self, view: tuple[Snapshot, Plan] | None, savings: Savings | None, now: float) -> bytes:
        derived: dict[str, _Series] = {}
        if view:
            derived |= _about_nodes(*view, self._config, now) | _about_cluster(*view)
        if savings:
            derived |= _about_savings(savings)
        return generate_latest(_Scrape(self.registry, derived))


def names() -> set[str]:
    """Returns every sample name that a scrape can hold."""
    own = Metrics(Config()).registry.collect()
    return {sample.name for family in own for sample in family.samples} | set(_DERIVED)
