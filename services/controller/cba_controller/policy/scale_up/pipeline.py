"""Turns demand into wakes: finds the machines for each demand, and hands them to admission."""

from collections.abc import Iterable
from typing import assert_never

from cba_controller.lifecycle.scope import is_managed
from cba_controller.model import Room
from cba_controller.policy.context import PlanContext
from cba_controller.policy.scale_up import sources
from cba_controller.policy.scale_up.demand import Demand, NodeDemand, PodDemand, WakeRequest
from cba_controller.policy.scale_up.placement import PodPlacement
from cba_controller.policy.scale_up.pool import SleeperPool
from cba_controller.policy.scale_up.room import find_room
from cba_controller.policy.usefulness import lasting_taints


class WakePipeline:
    """The wakes of one plan. They end up in `admission.actions`."""

    def __init__(self, context: PlanContext) -> None:
        self._context = context
        self._pool = SleeperPool(context)
        self.admission = self._pool.admission
        self.pods = PodPlacement(context, self._pool)

    def serve_all(self, *, when_idle: bool = False) -> None:
        """Serves in turn the sources that are for every plan, or those for a plan with nothing else to do."""
        for source in sources.SOURCES:
            if source.when_idle == when_idle:
                self.serve(source.demand(self._context, self._pool))

    def serve(self, demands: Iterable[Demand]) -> None:
        """Wakes what these need, beyond the machines that are on or on their way."""
        for demand in demands:
            if not self.admission.is_due(demand):
                continue
            match demand:
                case WakeRequest(trigger, node, why):
                    if self._pool.may_wake(node, trigger):
                        self._pool.wake(node, trigger, why)
                case PodDemand():
                    self.pods.place(demand)
                case NodeDemand():
                    self._make_up_numbers(demand)
                case _:
                    assert_never(demand)

    def room(self) -> dict[str, Room]:
        """Returns what each drain that sleepers wake for has to wait for, once all demand is served."""
        return find_room(self._context, self._pool, self.pods.placed)

    def _make_up_numbers(self, demand: NodeDemand) -> None:
        context, pool = self._context, self._pool
        if not (candidates := [node for node in pool.asleep.values() if demand.covers(node)]):
            return
        covered, counted = demand.supply(context)
        counted |= {
            n.name
            for n in pool.coming
            if demand.covers(n) and (demand.for_ordinary_pods or is_managed(n, context.config))
        } - covered
        if demand.empty:
            counted -= self.pods.promised
        missing = demand.count - len(counted)
        stand_ins = set() if demand.empty else counted & context.tainted_and_empty - self.pods.promised
        if missing + len(stand_ins) <= 0:
            return
        candidates.sort(key=lambda node: (bool(lasting_taints(node)), context.cost(node.name)))
        # Lazily, since each wake may reach a ceiling that rules out later candidates.
        allowed = (node for node in candidates if node.name in pool.asleep)
        for chosen, node in enumerate(allowed):
            # An untainted machine also takes the place of one that is tainted and empty.
            if chosen >= missing + (0 if lasting_taints(node) else len(stand_ins)):
                break
            pool.wake(node, demand.trigger, demand.why)
