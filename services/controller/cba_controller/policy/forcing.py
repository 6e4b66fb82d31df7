"""Works out what `cba limit --force` would stop, so that its user can be asked first."""

from collections.abc import Set
from typing import NamedTuple

from msgspec.structs import replace

from cba_controller.config.schema import Config
from cba_controller.lifecycle.phase import drained_for, uses_slot
from cba_controller.model import DrainTrigger, Limit, Pod, Snapshot, Verdict
from cba_controller.policy.context import PlanContext
from cba_controller.policy.shedding import Shedding


class Forcing(NamedTuple):
    """The outcome of a forced limit on the cluster as it is now."""

    limit: Limit
    """The order, with the nodes and workloads that force is needed for."""
    stopped: list[Pod]
    staying: dict[str, Verdict]
    """The nodes that stay on above the limit even so, and why."""


def force(limit: Limit, snapshot: Snapshot, config: Config, now: float) -> Forcing:
    """Returns what must be stopped to get under the limit: nothing, if enough nodes can go safely.

    Otherwise all that go are listed, since the pods of a node that could go safely may have counted on
    one that goes by force.
    """

    def pods_on(names: Set[str]) -> list[Pod]:
        return [pod for name in sorted(names) for pod in snapshot.on(name).workload if pod.deleted_at is None]

    def forcing(names: Set[str]) -> Limit:
        workloads = frozenset(pod.workload for pod in pods_on(names))
        return replace(limit, forced_nodes=frozenset(names), forced_workloads=workloads)

    def shedding(order: Limit) -> Shedding:
        ordered = replace(snapshot, state=replace(snapshot.state, limit=order))
        return Shedding(PlanContext(ordered, config, now))

    safely = shedding(limit)
    by_force = shedding(forcing(snapshot.nodes.keys() - safely.due.keys()))
    going = set(by_force.due) if len(by_force.due) > len(safely.due) else set()
    # A limit that is renewed must not call off the drains that it has begun.
    under_way = (n for n in snapshot.nodes.values() if uses_slot(n))
    going |= {node.name for node in under_way if drained_for(node) is DrainTrigger.FORCED_LIMIT}
    return Forcing(forcing(going), pods_on(going), by_force.verdicts)
